"""The reward that asks a reward model. It is here, above the other rewards, because it opens a saved model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import torch

from tunerhub import console
from tunerhub.build.classifier import LoadedClassifier
from tunerhub.build.saved_model import SavedModel
from tunerhub.component import Mark, MaybePath
from tunerhub.config.layers import Trust, from_python
from tunerhub.distributed import ranks
from tunerhub.engines.footprint import stored_bytes
from tunerhub.errors import UserError, suggest
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.pooling import PooledEncoder, Subject
from tunerhub.preprocessors.whole_texts import WholeTexts
from tunerhub.rewards.base import Completion, Reward


class ModelReward(Reward):
    """What a reward model gives the prompt and the sample, or a classifier's score for one of its labels."""

    class Options(Reward.Options):
        name: Annotated[str, MaybePath()]
        """Anything that model.name may be, such as a run of trainer.type=reward. It has a tokenizer of its own."""
        revision: str | None = None
        """A branch, tag or commit on the hub."""
        label: Annotated[str | None, Mark.VERBATIM] = None
        """For a classifier, the label whose probability is the reward."""
        reads: Literal["conversation", "reply"] = "conversation"
        """Whether it is given the prompt and the sample as a chat, or the sample alone as a text."""
        bits: Literal[4, 8] | None = None
        """Load it quantised."""
        device: Annotated[str, Mark.ON_RESUME] = "auto"
        """A torch device, such as cpu or cuda:1."""

    options: Options
    _has_cut = False

    def check_columns(self, columns: Sequence[str]) -> None:
        self._output  # noqa: B018 (it opens the model, and checks the label)

    def load(self) -> None:
        self._loaded  # noqa: B018

    def weight_bytes(self, device: torch.device) -> int:
        if self.options.device not in ("auto", device.type, f"{device.type}:0"):
            return 0
        return sum(stored_bytes(self._saved.sketch(device)))

    def score(self, samples: Sequence[Completion]) -> list[float]:
        subjects = list(map(self._subject, samples))
        if not self._has_cut and any(subject.is_cut for subject in subjects):
            self._has_cut = True
            length = self._saved.encoder.preprocessor.length
            console.warn(f"{self.options.name} reads at most {length:,} tokens, so it misses the end of some samples.")
        with ranks.alone():
            logits = self._loaded.logits([subject.example for subject in subjects])
        assert self._saved.labels
        return self._saved.labels.scores(torch.cat(logits))[:, self._output].tolist()

    @cached_property
    def _saved(self) -> SavedModel:
        options = self.options
        nodes: dict[str, Any] = {"model.revision": options.revision, "train.device": options.device}
        nodes["preprocessor.overflow"] = "cut"
        if options.bits:
            nodes["tuner"] = {"type": "qlora", "bits": options.bits}
        with ranks.alone():  # Only one rank asks the rewards.
            saved = SavedModel(options.name, [from_python("the reward", nodes, Trust.LITERAL)])
        if not saved.classifies:
            raise UserError(f"{options.name} is a language model. Train a reward model with trainer.type=reward.")
        return saved

    @cached_property
    def _output(self) -> int:
        """Which of the head's outputs is the reward."""
        labels, label = self._saved.labels, self.options.label
        assert labels is not None
        if label is None and len(labels.names) == 1:
            return 0
        if label not in labels.numbers:
            problem = "needs a `label` to reward" if label is None else f"has no label {label!r}"
            raise UserError(f"{self.options.name} {problem}. {suggest(label or '', labels.names)}")
        return labels.numbers[label]

    @cached_property
    def _loaded(self) -> LoadedClassifier:
        with ranks.alone():
            return LoadedClassifier(self._saved, self._saved.encoder.preprocessor.length)

    def _subject(self, sample: Completion) -> Subject:
        encoder = self._saved.encoder
        assert isinstance(encoder, PooledEncoder) and isinstance(encoder.preprocessor, WholeTexts)
        if self.options.reads == "reply":
            return encoder.ready(encoder.preprocessor.subject([sample.reply or " "]))
        # Whatever a sample holds, it must get a score.
        conversation = Conversation(
            [*sample.prompt, {"role": "assistant", "content": sample.reply}], list(sample.tools)
        )
        return encoder.ready(encoder.preprocessor.subject(conversation, checks=False))
