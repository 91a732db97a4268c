"""Objectives on preference pairs. Each has one term a pair."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from tunerhub import console
from tunerhub.config.schema import Settings
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.forward.readout import Scores
from tunerhub.models.labels import REWARD, Labels
from tunerhub.models.placement import sent
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers.policy import Policy
from tunerhub.trainers.base import Prepared, Score, Trainer
from tunerhub.tuners.base import Tuner

_PAIRS_AT_ONCE = 256


class Preferring(Trainer):
    """A subclass gives each pair's `margins`, and a `loss` that falls as they grow."""

    compares = True
    heads = ("causal",)
    metrics: tuple[str, ...] = ("reward_margin", "reward_accuracy", "preference_accuracy")
    rate_share: ClassVar[float] = 1 / 20
    """Of the tuner's rate for sft. At that rate a policy leaves its start behind within a few steps."""

    @classmethod
    def learning_rate(cls, tuner: type[Tuner]) -> float:
        return float(f"{tuner.learning_rate * cls.rate_share:.3g}")

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def margins(self, scores: Scores) -> Tensor:
        """The chosen side's reward less the rejected side's."""
        raise NotImplementedError

    def measure(self, scores: Scores) -> dict[str, Tensor]:
        margins = self.margins(scores)
        ahead = margins.round(decimals=4).sign()  # At the start, DPO's margins are only rounding.
        return {"reward_margin": margins.sum(), "reward_accuracy": (ahead + 1).sum() / 2}


def _totals(scores: Scores, per_token: bool) -> Tensor:
    """Two rows, chosen and rejected, of each pair's log-probability."""
    reduce = torch.mean if per_token else torch.sum
    return torch.stack([torch.stack([reduce(tokens) for tokens in side]) for side in scores.by_side()])


def _cross_entropy(scores: Scores) -> Tensor:
    """For each pair, the mean over its chosen side's tokens."""
    return -_totals(scores, per_token=True)[0]


class Dpo(Preferring):
    """Direct preference optimisation (Rafailov et al., 2023). The reference is the model as the run began."""

    class Options(Trainer.Options):
        beta: PositiveFloat = 0.1
        """The higher, the closer the model stays to the reference."""
        loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
        """DPO's own, IPO's squared one (Azar et al., 2023), or a hinge (Liu et al., 2023)."""
        label_smoothing: float = Field(0.0, ge=0, lt=0.5)
        """The share of the pairs that are taken to be the wrong way round. For the sigmoid loss."""
        sft_weight: NonNegativeFloat = 0.0
        """The weight of the chosen side's mean cross-entropy."""
        per_token: bool = False
        """Divide each side's log-ratio by its number of tokens, as TRL does for IPO."""

        @model_validator(mode="after")
        def _smoothing_is_for_sigmoid(self) -> Self:
            if self.label_smoothing and self.loss != "sigmoid":
                raise ValueError(f"label_smoothing is for the sigmoid loss, not {self.loss}.")
            return self

    options: Options

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.reference: dict[int, list[float]] = {}
        """By a pair's digest, its two sides' log-probabilities at the start."""
        self._is_streamed = False
        self._of_last_update: list[int] = []
        """The digests that `reference` has only for a stream's latest update."""

    @classmethod
    def takes_images(cls) -> bool:
        return cls.examples_for is Dpo.examples_for

    def expect_stream(self, settings: Settings) -> None:
        self._is_streamed = self.keeps_start = True

    def examples_for(self, rows: Examples, step: int, policy: Policy) -> Prepared:
        """A stream's pairs get their reference as they come."""
        pairs = list(rows)
        if self._is_streamed:
            for digest in self._of_last_update:
                del self.reference[digest]
            self._of_last_update = list({pair.digest() for pair in pairs} - self.reference.keys())
            with policy.as_it_began():
                self.prepare(pairs, policy.score)
        return Prepared(pairs)

    def prepare(self, examples: Iterable[Example], score: Score) -> None:
        new = (example for example in examples if example.digest() not in self.reference)
        with console.counting("scoring pairs with the reference") as show:
            while pairs := list(islice(new, _PAIRS_AT_ONCE)):
                totals = _totals(Scores(pairs, torch.cat(list(score(pairs)))), self.options.per_token)
                self.reference.update(zip(map(Example.digest, pairs), totals.T.tolist(), strict=True))
                show(len(self.reference))

    def margins(self, scores: Scores) -> Tensor:
        reference = torch.tensor([self.reference[pair.digest()] for pair in scores.examples]).T
        now = _totals(scores, self.options.per_token)
        chosen, rejected = now - sent(reference, now.device)
        return self.options.beta * (chosen - rejected)

    def loss(self, scores: Scores) -> Tensor:
        options = self.options
        margins = self.margins(scores)
        if options.loss == "ipo":
            losses = ((margins - 0.5) / options.beta) ** 2
        elif options.loss == "hinge":
            losses = relu(1 - margins)
        else:
            flipped = options.label_smoothing
            losses = -(1 - flipped) * logsigmoid(margins) - flipped * logsigmoid(-margins)
        return (losses + options.sft_weight * _cross_entropy(scores)).sum()

    def state_dict(self) -> dict[str, Tensor]:
        if self._is_streamed:  # Only the validation pairs' would be of use, and `prepare` makes those again.
            return {}
        digests = np.fromiter(self.reference, np.uint64).view(np.int64)
        return {"digests": torch.from_numpy(digests), "reference": torch.tensor(list(self.reference.values()))}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        digests = state["digests"].numpy().view(np.uint64).tolist()
        self.reference = dict(zip(digests, state["reference"].tolist(), strict=True))


class Orpo(Preferring):
    """Odds ratio preference optimisation (Hong et al., 2024): cross-entropy on the chosen side, and no reference."""

    rate_share = 1 / 4

    class Options(Trainer.Options):
        beta: PositiveFloat = 0.1
        """The weight of the odds ratio's loss; the paper's lambda."""

    options: Options

    def margins(self, scores: Scores) -> Tensor:
        means = _totals(scores, per_token=True)
        # A side that is certain, to rounding, would have infinite odds.
        chosen, rejected = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
        return chosen - rejected

    def loss(self, scores: Scores) -> Tensor:
        return (_cross_entropy(scores) - self.options.beta * logsigmoid(self.margins(scores))).sum()


class Simpo(Preferring):
    """Simple preference optimisation (Meng et al., 2024). A reward is a mean log-probability, with no reference."""

    class Options(Trainer.Options):
        beta: PositiveFloat = 2.0
        """The scale of the rewards."""
        gamma: NonNegativeFloat = 1.0
        """The margin to aim for."""
        sft_weight: NonNegativeFloat = 0.0
        """The weight of the chosen side's mean cross-entropy. With 1 this is CPO-SimPO."""

    options: Options

    def margins(self, scores: Scores) -> Tensor:
        chosen, rejected = _totals(scores, per_token=True)
        return self.options.beta * (chosen - rejected)

    def loss(self, scores: Scores) -> Tensor:
        losses = -logsigmoid(self.margins(scores) - self.options.gamma)
        return (losses + self.options.sft_weight * _cross_entropy(scores)).sum()


class RewardModel(Preferring):
    """A head that gives a conversation one number, which is to be higher for the chosen side (Bradley and Terry)."""

    reads = "texts"
    preprocessor = "reward_pairs"
    metrics = ("reward_margin", "reward_accuracy")
    rate_share = 1 / 2

    def choose_labels(self, data: Data, stored: Labels | None) -> Labels:
        return REWARD

    def margins(self, scores: Scores) -> Tensor:
        assert scores.logits is not None
        chosen, rejected = scores.logits.view(-1, 2).T
        return chosen - rejected

    def loss(self, scores: Scores) -> Tensor:
        return -logsigmoid(self.margins(scores)).sum()
