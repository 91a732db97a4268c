"""The base class of trainers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat
from torch import Tensor

from tunerhub.component import Component
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.errors import UserError
from tunerhub.forward.divergence import Teacher
from tunerhub.forward.readout import LOG_PROBS, POOLED_LOGITS, Readout, Scores
from tunerhub.metrics.base import Answer
from tunerhub.models.labels import Labels
from tunerhub.models.parts import HeadKind
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.pipeline import Data, Reads
from tunerhub.samplers.policy import Policy
from tunerhub.trainers.rollouts import Rollout
from tunerhub.tuners.base import Tuner

Score = Callable[[Sequence[Example]], Sequence[Tensor]]
"""For each example, the log-probabilities of its target tokens, without dropout or gradients."""


@dataclass(frozen=True)
class Prepared:
    """What a trainer makes of some rows."""

    examples: Sequence[Example]
    measures: Mapping[str, float] = field(default_factory=dict)
    """What it found on the way. They are logged as they are."""
    rollouts: Sequence[Rollout] = ()
    answers: Sequence[Answer] = ()
    """In an evaluation, the rows' greedy answers if it has made them, so that metrics need not."""


class TeacherName(NamedTuple):
    name: str
    revision: str | None = None
    bits: int | None = None


class Trainer(Component):
    """Says what the loss is. An update minimises the sum of `loss` over its micro-batches, divided by `count`."""

    kind = "trainers"
    compares: ClassVar[bool] = False
    """Whether its examples are preference pairs."""
    extras: ClassVar[tuple[str, ...]] = ()
    """The extras that it reads of every example."""
    preprocessor: ClassVar[str | None] = None
    """What `preprocessor.type: auto` comes to. By default that is `preference` for pairs, and else stays `auto`."""
    heads: ClassVar[tuple[HeadKind, ...]] = ("causal", "seq2seq")
    """The kinds of model that it can train."""
    metrics: tuple[str, ...] = ()
    """Registered metrics that every evaluation computes."""
    reads: ClassVar[Reads] = "answers"
    """With `prompts` a row is its prompt alone, with no targets. With `either`, only a row that has no answer is.

    With `texts` the model gets a head that scores each sequence as a whole, and the loss is built on `Scores.logits`.
    """
    examples_per_row = 1
    pack_multiple: ClassVar[int] = 1
    """How many times its tokens an example takes of `train.pack_length`."""
    updates_per_batch = 1
    """How many updates in a row get the same rows."""
    keeps_start = False
    """Whether it calls `Policy.as_it_began`."""
    uses_dropout: ClassVar[bool] = True
    """False for a loss that compares the model with what `Policy` gives, which never has dropout."""
    teacher_name: TeacherName | None = None
    """A second model, for `readout`."""

    class Options(Component.Options):
        router_loss: NonNegativeFloat = 0.0
        """The weight of a mixture of experts' balancing loss. It depends on how an update is cut into passes."""

    options: Options

    @classmethod
    def learning_rate(cls, tuner: type[Tuner]) -> float:
        """What `lr: auto` comes to."""
        return tuner.learning_rate

    @classmethod
    def takes_images(cls) -> bool:
        """One that makes examples of its own must say so, and give them their `images`."""
        return cls.reads == "answers" and cls.examples_for is Trainer.examples_for

    @property
    def needs_reference(self) -> bool:
        """Whether its loss depends on the model as the run began. `eval` then opens that too, for `prepare`."""
        return type(self).prepare is not Trainer.prepare

    @property
    def reported(self) -> dict[str, bool]:
        """Measures that every evaluation gives under their own names, each with whether higher is better."""
        return {}

    def choose_labels(self, data: Data, stored: Labels | None) -> Labels:
        """For a trainer of `texts`, what the head's outputs are to stand for. `stored` are the model's own, if any."""
        raise NotImplementedError

    def use_labels(self, labels: Labels) -> None:
        """Called with those that it chose, or with a saved model's."""

    def check(self, settings: Settings, data: Data) -> None:
        """Raise `UserError` for what would make it fail later. Called before the model is loaded."""

    def check_rows(self, rows: Examples) -> None:
        """What `eval` calls in place of `check`."""

    def expect_stream(self, settings: Settings) -> None:
        """Called first with `dataset.streaming`. `check` then gets a sample, and `prepare` no training rows."""
        if type(self).prepare is not Trainer.prepare:
            raise UserError(
                f"trainer.type = {settings.trainer.name!r} goes through all its rows before the first step, so it "
                "can't take dataset.streaming."
            )

    def check_streamed(self, rows: Examples) -> None:
        """Raise `UserError` for rows of a stream that `check` would have refused. Every rank calls it."""

    def load_helpers(self) -> None:
        """Load any other models that it asks. Called before memory is planned."""

    def helper_bytes(self, device: torch.device) -> int:
        """For `tunerhub plan`: what their weights take of this device."""
        return 0

    def is_wanted(self, example: Example) -> bool:
        """Whether the example's answer is one to give. Metrics compare the model only with those."""
        return True

    def judge_answers(self, rows: Examples, preprocessor: Preprocessor) -> dict[int, dict[str, float | None]]:
        """For `preview`: what each of its rewards gives a row's own answer, by the index of each row that has one."""
        return {}

    def new_tokens(self, rows: Examples) -> ArrayLike:
        """The most tokens that it adds to each row, for the plan of memory."""
        return 0

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        """Called just before each update, on every rank with all the rows. After a `RunError` the run is saved."""
        return Prepared(list(rows))

    def examples_to_evaluate(self, rows: Examples, policy: Policy, max_new_tokens: int | None) -> Prepared:
        """A `loss` among the measures takes the place of the examples' own."""
        return Prepared(list(rows))

    def readout(self, teacher: Teacher | None) -> Readout:
        """What `loss` is given of the logits."""
        return POOLED_LOGITS if self.reads == "texts" else LOG_PROBS

    def has_gradient(self, example: Example) -> bool:
        """An example whose loss is certain to be zero is counted, but not computed."""
        return True

    def count(self, examples: Sequence[Example]) -> float:
        """How many terms the loss of these examples has: by default their target tokens."""
        return sum(example.targets for example in examples)

    def loss(self, scores: Scores) -> Tensor:
        """The sum, never the mean, of the loss's terms in one micro-batch."""
        raise NotImplementedError

    def measure(self, scores: Scores) -> dict[str, Tensor]:
        """Other sums over a micro-batch. They are divided by `count` as the loss is, and logged."""
        return {}

    def prepare(self, examples: Iterable[Example], score: Score) -> None:
        """Called on every start, after `load_state_dict`, while the model has the weights that the run began with.

        `examples` are all that the run has still to see. Every rank must make the same calls of `score`.
        """

    def prepare_to_evaluate(self, rows: Examples, policy: Policy) -> None:
        """What `eval` calls in place of `prepare`, with the model that the run began with."""
        self.prepare(list(rows), policy.score)

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint keeps."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state_dict` gave."""
