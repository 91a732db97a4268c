"""Group relative policy optimisation."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from tunerhub import console
from tunerhub.config.schema import Choice, Settings, Slots
from tunerhub.data.examples import Example
from tunerhub.data.sampler import Sampler, streamed_steps
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.forward.divergence import Teacher
from tunerhub.forward.readout import Readout, Scores
from tunerhub.generation.samples import Decoding, Sample
from tunerhub.metrics.base import Answer
from tunerhub.models.placement import sent
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.pipeline import Data
from tunerhub.preprocessors.unanswered import Asked
from tunerhub.rewards.completions import completion, own_answers
from tunerhub.rewards.judging import Judge, Verdict
from tunerhub.samplers.policy import Policy
from tunerhub.trainers import advantages, sampling
from tunerhub.trainers.base import Prepared
from tunerhub.trainers.rollouts import Rollout
from tunerhub.trainers.sampling import Alarm, SamplingTrainer
from tunerhub.tuners.base import Tuner

# A reward is logged under its key, beside these.
_LOGGED = {
    *("step", "epoch", "loss", "lr", "grad_norm", "tokens_per_second", "reward", "reward_std", "tied_groups"),
    *("completion_length", "truncated", "kl", "clipped", "sampler_gap"),
}


@dataclass
class _Batch:
    """The samples of some updates in a row."""

    rollouts: list[Rollout]
    log_probs: dict[str, list[list[float]]] = field(default_factory=dict)
    """Of each rollout's tokens, as far as the loss needs them: when `drawn`, by the `sampler`, by the `reference`."""


class _Terms(NamedTuple):
    """For each token."""

    losses: Tensor
    measures: dict[str, Tensor]


class Grpo(SamplingTrainer):
    """GRPO (Shao et al., 2024): sample a group of answers to each prompt, and move towards those with more reward."""

    reads = "prompts"
    metrics = ("reward",)
    uses_dropout = False

    class Options(SamplingTrainer.Options):
        rewards: Annotated[dict[str, Choice], Slots("rewards", ())]
        """What a sample is worth. The key is the default type, and null removes one."""
        group_size: int = Field(8, ge=2)
        """Samples of each prompt. train.batch_size counts prompts."""
        loss: Literal["dapo", "grpo", "dr_grpo", "gspo"] = "dapo"
        """A mean over all tokens; of each sample's mean; over samples × max_new_tokens; or with a ratio a sample."""
        scale: advantages.Scale = "group"
        """What divides an advantage: the standard deviation of its group's rewards, of the update's, or nothing."""
        beta: NonNegativeFloat = 0.0
        """The weight of the KL term. The reference is the model as the run began."""
        updates_per_batch: PositiveInt = 1
        """How many updates in a row learn from the same samples. From the second on, their ratios are clipped."""
        epsilon: float = Field(0.2, gt=0, le=1)
        """A ratio is clipped at 1 − epsilon and 1 + epsilon."""
        epsilon_high: PositiveFloat | None = None
        """Takes the place of epsilon in the upper bound. DAPO has 0.28."""
        max_correction: float = Field(3.0, ge=1)
        """For a sampler whose probabilities differ from the model's, the most that a token is weighted up."""

        @field_validator("rewards")
        @classmethod
        def _has_usable_keys(cls, rewards: dict[str, Choice]) -> dict[str, Choice]:
            if not rewards:
                raise ValueError("grpo needs a reward. Add one such as trainer.rewards.exact_match={}.")
            for key in rewards:
                if key in _LOGGED or key.startswith("eval_"):
                    raise ValueError(f"metrics.jsonl has another use for {key!r}. Give that reward another key.")
            return rewards

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.judge = Judge(self.options.rewards)
        self.examples_per_row = self.options.group_size
        self.updates_per_batch = self.options.updates_per_batch
        self.keeps_start = self.options.beta > 0
        self._batch = _Batch([])
        self._count_per_token = 1.0
        self._tied = Alarm(share=0.9, latest=64, fewest=4)

    @classmethod
    def learning_rate(cls, tuner: type[Tuner]) -> float:
        return float(f"{tuner.learning_rate / 4:.3g}")

    @property
    def reported(self) -> dict[str, bool]:
        return {key: reward.options.weight >= 0 for key, reward in self.judge.rewards.items()}

    def check(self, settings: Settings, data: Data) -> None:
        with console.silenced():  # The run makes its own, and says what there is to say.
            steps = Sampler(settings.train, len(data.train), self.updates_per_batch)
        self.judge.total_steps, self.judge.steps_per_epoch = steps.total_steps, steps.steps_per_epoch
        if data.stream and settings.train.max_steps:
            self.judge.total_steps, self.judge.steps_per_epoch = streamed_steps(settings.train)
        self.check_rows(data.train + data.val if data.val else data.train)
        super().check(settings, data)

    def check_rows(self, rows: Examples) -> None:
        ranks.on_main(lambda: self.judge.check(rows))

    def check_streamed(self, rows: Examples) -> None:
        ranks.on_main(lambda: self.judge.check_judged(rows))

    def load_helpers(self) -> None:
        ranks.on_main(self.judge.load)

    def helper_bytes(self, device: torch.device) -> int:
        return self.judge.weight_bytes(device)

    def judge_answers(self, rows: Examples, preprocessor: Preprocessor) -> dict[int, Verdict]:
        answers = own_answers(rows, preprocessor)
        return dict(zip(answers, self.judge.verdicts(list(answers.values())), strict=True)) if answers else {}

    def new_tokens(self, rows: Examples) -> ArrayLike:
        return self.options.max_new_tokens

    def readout(self, teacher: Teacher | None) -> Readout:
        return Readout(self.options.temperature)

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        if (step - 1) % self.updates_per_batch == 0:
            self._batch = self._new_batch(rows, step, policy)
        rollouts = self._batch.rollouts
        examples = []
        for number, rollout in enumerate(rollouts):
            extras = {name: np.array(values[number], np.float32) for name, values in self._batch.log_probs.items()}
            examples.append(rollout.example(extras | {"advantage": rollout.advantage}))
        computed = sum(example.targets for example in examples if self.has_gradient(example))
        self._count_per_token = self.count(examples) / computed if computed else 0.0
        measures = advantages.mean_rewards(rollouts) | advantages.spread_measures(rollouts)
        return Prepared(examples, measures | sampling.length_measures(rollouts), rollouts)

    def examples_to_evaluate(self, rows: Examples, policy: Policy, max_new_tokens: int | None) -> Prepared:
        """The loss is minus the reward, so whatever follows a loss follows that."""
        samples = sampling.new_samples(rows, Decoding(max_new_tokens or self.options.max_new_tokens), seed=())
        policy.generate(samples)
        sampling.check_ended(samples, rows)
        rollouts = self._judged(samples, rows, 0, policy)
        decode = policy.preprocessor.tokenizer.decode
        answers = []
        for rollout, row in zip(rollouts, rows, strict=True):
            texts = decode(rollout.prompt_ids), (Asked.of(row).answer or "").strip(), rollout.completion.strip()
            answers.append(Answer(rollout.group, *texts, rollout.finished))
        means = advantages.mean_rewards(rollouts)
        return Prepared([], means | {"loss": -means["reward"]}, rollouts, answers)

    def has_gradient(self, example: Example) -> bool:
        return bool(example.extras["advantage"] or self.options.beta)

    def count(self, examples: Sequence[Example]) -> float:
        if self.options.loss == "dapo":
            return super().count(examples)
        return len(examples) * (self.options.max_new_tokens if self.options.loss == "dr_grpo" else 1)

    def loss(self, scores: Scores) -> Tensor:
        losses = self._terms(scores).losses
        if self.options.loss in ("grpo", "gspo"):
            losses = losses / _for_each_token(scores, [example.targets for example in scores.examples])
        return losses.sum()

    def measure(self, scores: Scores) -> dict[str, Tensor]:
        """Means over the update's computed tokens, whatever the loss is divided by."""
        return {name: values.sum() * self._count_per_token for name, values in self._terms(scores).measures.items()}

    def state_dict(self) -> dict[str, Tensor]:
        if self.updates_per_batch == 1:
            return {}
        return {"batch": torch.frombuffer(bytearray(json.dumps(asdict(self._batch)), "ascii"), dtype=torch.uint8)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        saved = json.loads(state["batch"].numpy().tobytes())
        self._batch = _Batch([Rollout(**fields) for fields in saved["rollouts"]], saved["log_probs"])

    def _new_batch(self, rows: Examples, step: int, policy: Policy) -> _Batch:
        samples = self.sample(rows, step, policy)
        rollouts = self._judged(samples, rows, step, policy)
        advantages.assign(rollouts, self.options.scale)
        if self._tied.rings(map(advantages.is_tied, advantages.groups_of(rollouts))):
            console.warn(
                f"step {step}: in {self._tied} groups all samples got the same reward, and such a group teaches "
                f"nothing. The mean reward is {advantages.mean_rewards(rollouts)['reward']:.3g}. If the model never "
                "earns it, add a reward for a part of the task, or run sft first. If it always does, use harder rows."
            )
        batch = _Batch(rollouts)
        if samples[0].log_probs is not None:
            batch.log_probs["sampler"] = [sample.log_probs or [] for sample in samples]
        if self.updates_per_batch > 1:
            batch.log_probs["drawn"] = self._log_probs(rollouts, policy)
        if self.options.beta:
            with policy.as_it_began():
                batch.log_probs["reference"] = self._log_probs(rollouts, policy)
        return batch

    def _judged(self, samples: Sequence[Sample], rows: Examples, step: int, policy: Policy) -> list[Rollout]:
        """One rank asks the rewards, about all samples at once, so that none can depend on the number of ranks."""
        size = len(samples) // len(rows)
        completions = [
            completion(rows, number // size, policy.preprocessor, sample.ids, sample.end == "stop", step)
            for number, sample in enumerate(samples)
        ]
        rollouts = sampling.rollouts_of(samples, [shown.text for shown in completions], rows, step)
        with ranks.timed(False):
            verdicts = ranks.on_main(lambda: self.judge.verdicts(completions))
        for rollout, verdict in zip(rollouts, verdicts, strict=True):
            rollout.rewards, rollout.reward = verdict, self.judge.total(verdict)
        return rollouts

    def _log_probs(self, rollouts: Sequence[Rollout], policy: Policy) -> list[list[float]]:
        """Zeros for a sample that has no gradient."""
        examples = [rollout.example({"advantage": rollout.advantage}) for rollout in rollouts]
        needed = list(filter(self.has_gradient, examples))
        scored = dict(zip(needed, policy.score(needed, self.options.temperature), strict=True))
        return [scored[example].tolist() if example in scored else [0.0] * example.targets for example in examples]

    def _terms(self, scores: Scores) -> _Terms:
        options, now = self.options, scores.log_probs
        given = {name: _of_tokens(scores, name) for name in self._batch.log_probs}
        advantage = _for_each_token(scores, [example.extras["advantage"] for example in scores.examples])
        drawn = given.get("drawn", now.detach())
        log_ratio = now - drawn
        ratio = (_sample_means(scores, log_ratio) if options.loss == "gspo" else log_ratio).exp()
        clipped = ratio.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
        losses = -torch.minimum(ratio * advantage, clipped * advantage)
        measures = {"clipped": clipped * advantage < ratio * advantage} if "drawn" in given else {}
        if "sampler" in given:  # Truncated importance sampling.
            gap = drawn - given["sampler"]
            losses = losses * gap.exp().clamp(max=options.max_correction)
            measures["sampler_gap"] = gap.abs()
        if "reference" in given:
            behind = given["reference"] - now
            # The ratio is 1 at first, but its gradient makes that of the estimate the gradient of the KL.
            measures["kl"] = (behind.exp() - behind - 1) * log_ratio.exp()
            losses = losses + options.beta * measures["kl"]
        return _Terms(losses, measures)


def _of_tokens(scores: Scores, extra: str) -> Tensor:
    return sent(np.concatenate([example.extras[extra] for example in scores.examples]), scores.log_probs.device)


def _for_each_token(scores: Scores, values: Sequence[float]) -> Tensor:
    lengths = [example.targets for example in scores.examples]
    return sent(np.repeat(np.array(values, np.float32), lengths), scores.log_probs.device)


def _sample_means(scores: Scores, values: Tensor) -> Tensor:
    """For each token, the mean over its sample."""
    parts = values.split([example.targets for example in scores.examples])
    return torch.cat([part.mean().expand(len(part)) for part in parts])
