"""A run: its parts, how far it has come, and what hooks may ask of it."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from transformers import PreTrainedTokenizerBase

from tunerhub.config.schema import Settings
from tunerhub.config.tree import Section
from tunerhub.data.feed import Feed
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.errors import RunError, UserError
from tunerhub.export.model_folder import ModelWriter
from tunerhub.generation import replies
from tunerhub.generation.samples import Decoding
from tunerhub.optim.schedules import Schedule
from tunerhub.preprocessors.pipeline import Data
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.signature import Signature
from tunerhub.runs.state import State, Update
from tunerhub.trainers.rollouts import Rollout
from tunerhub.training import evaluation
from tunerhub.training.executor import Executor
from tunerhub.training.hook import Hook, Phase
from tunerhub.training.policy import LivePolicy

Event = Literal["before_train", "after_step", "after_epoch", "after_eval", "after_last_step", "after_train"]


@dataclass
class Run:
    settings: Settings
    config: Section
    """The same as a tree, with where each value came from."""
    data: Data
    feed: Feed
    policy: LivePolicy
    schedule: Schedule
    hooks: dict[str, Hook]
    writer: ModelWriter
    signature: Signature
    folder: RunFolder
    state: State = field(default_factory=State)
    status: Literal["ready", "running", "finished", "stopped", "failed"] = "ready"
    error: BaseException | None = None
    """What ended the run, if its status is stopped or failed."""
    update: Update | None = None
    """The step just made."""
    rollouts: Sequence[Rollout] = ()
    """The samples that it learnt from, if the trainer has any."""
    metrics: dict[str, float] = field(default_factory=dict)
    """This step's evaluation, by metric; empty if there was none."""
    keep_checkpoints: int | None = None
    """How many of the latest checkpoints stay, besides the best. None keeps all."""
    checkpoint_wanted: bool = False
    failure: RunError | None = None
    """Ends the run once all hooks have seen this step and it has been saved."""
    peak_memory: int = 0
    """The most that any rank has used."""

    @property
    def executor(self) -> Executor:
        return self.policy.executor

    @property
    def engine(self) -> Engine:
        return self.executor.engine

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return self.state.step

    @property
    def total_steps(self) -> int:
        return self.signature.total_steps

    @property
    def is_main(self) -> bool:
        """Hooks run on every rank. Only this one should write files or send messages."""
        return ranks.is_main()

    @property
    def is_over(self) -> bool:
        return self.step >= self.total_steps or self.state.stop_reason is not None

    @property
    def at_epoch_end(self) -> bool:
        return self.step % self.feed.steps_per_epoch == 0

    @property
    def model(self) -> Any:
        """Between steps it is in eval mode, with its ordinary attention."""
        return self.executor.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.data.preprocessor.tokenizer

    @property
    def work_dir(self) -> Path:
        return self.folder.path

    def evaluate(self, metrics: Iterable[str] = (), max_new_tokens: int | None = None) -> dict[str, float]:
        """Compute the loss, these metrics, the trainer's and those that hooks watch, on the validation data."""
        if self.data.val is None:
            raise UserError("a hook asked for an evaluation, but there is no validation data.")
        watched = (name for hook in self.hooks.values() for name in hook.watches())
        trainer = self.executor.trainer
        names = ["loss", *trainer.metrics, *metrics, *watched]
        wanted = [name for name in dict.fromkeys(names) if name not in self.metrics]
        if wanted:
            generates = any(evaluation.metric(name).generates for name in wanted)
            result = evaluation.evaluate(self.policy, self.data.val, generates, max_new_tokens)
            computed = evaluation.compute(result, wanted, trainer)
            self.metrics |= computed
            self.state.higher_is_better |= evaluation.directions(computed, trainer)
        return self.metrics

    def answer(self, prompt: str, max_new_tokens: int = 64) -> str:
        """The model's greedy answer to a user's message."""
        if self.data.labels:
            raise UserError("a hook asked for an answer, but this model scores texts, and writes none.")
        messages = [{"role": "user", "content": prompt}]
        with self.policy.sampler() as sampler:
            return replies.reply(sampler, self.data.preprocessor, messages, Decoding(max_new_tokens)).text

    def stop(self, reason: str) -> None:
        """Finish the run after this step."""
        self.state.stop_reason = reason

    def save_checkpoint(self, best: bool = False) -> None:
        """Have a checkpoint written once all hooks have seen this step. `model/` gets the last one marked best."""
        self.checkpoint_wanted = True
        if best:
            self.state.best_step = self.step

    def agree(self) -> None:
        """What a hook has asked for on any rank holds on all."""
        requests = ranks.gather((self.state.stop_reason, self.checkpoint_wanted, self.state.best_step))
        reasons, wanted, bests = zip(*requests, strict=True)
        self.state.stop_reason = next((reason for reason in reasons if reason is not None), None)
        self.checkpoint_wanted = any(wanted)
        self.state.best_step = max(filter(None, bests), default=None)

    def notify(self, event: Event) -> None:
        hooks = sorted(self.hooks.values(), key=lambda hook: get_args(Phase).index(hook.phase))
        if event != "after_train":
            for hook in hooks:
                getattr(hook, event)(self)
            return
        with ExitStack() as stack:  # Each gets to close its files, whichever of them fails.
            for hook in reversed(hooks):
                stack.callback(hook.after_train, self)
