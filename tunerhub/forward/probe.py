"""The start-up self-check: the fast path is used only as far as the loaded model proves it right."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tunerhub import console
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.errors import UserError, cause
from tunerhub.forward import head, mixers
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.models import embeddings
from tunerhub.models.placement import is_out_of_memory

# The largest relative difference in logits that rounding explains, as a mean over an example's tokens.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15, torch.int8: 0.3}


def choose_path(
    model: Any, data: Iterable[Example], mode: str, dtype: torch.dtype, longest: int, budget: int
) -> ForwardPath:
    """`mode` is train.packing. It runs inside `Engine.call`, and all ranks come to the same verdict."""
    probe = Probe(model, data, dtype, longest)
    config = model.config.get_text_config()
    path = ForwardPath()
    if mode != "off":
        with or_plain("the chunked head", mode):
            measured = ForwardPath(head=head.measure(model.get_output_embeddings(), probe.stock_logits))
            probe.check_agreement(measured, packing.rectangle(probe.examples[:1]))
            path = measured
    if mode == "on" or (mode == "auto" and not model.config.is_encoder_decoder):
        with or_plain("packed attention", mode):
            if model.config.is_encoder_decoder:
                raise Unsupported("it is an encoder-decoder")
            check_config(config, longest, budget)
            packed = replace(path, packed=True, mixing=mixers.mixing_of(model))
            probe.check_agreement(packed, packing.tree(probe.examples))
            probe.check_isolation(packed)
            return packed
    return padded_if(partial(probe.check_agreement, path, packing.rectangle(probe.examples)), path, config, longest)


def padded_if(check_padding: Callable[[], None], path: ForwardPath, config: Any, longest: int) -> ForwardPath:
    """The plain path, with a pass for each example unless the check finds that padding changes nothing."""
    try:
        _check_rope(config, longest)
        check_padding()
    except Unsupported as reason:
        console.note(f"each example gets a pass of its own, because the model can't be padded: {reason}.")
        return replace(path, unpadded=True)
    return path


@torch.no_grad()
def uses_random_numbers(model: Any, data: Examples, path: ForwardPath) -> bool:
    """Whether a training pass on the CPU uses random numbers, as dropout does."""
    before = torch.get_rng_state()
    scorer = Scorer(model, path)
    with torch.random.fork_rng([]), scorer.mode(training=True):
        scorer.states(packing.tree([Example(data[0].text_ids[:3])]))
        return not torch.equal(before, torch.get_rng_state())


def reason_for(error: Exception) -> str:
    """Why a path that raised this can't be taken, as a clause."""
    return str(error) if isinstance(error, Unsupported) else f"it failed there ({cause(error)})"


@contextmanager
def failing_to(fall_back: Callable[[str], None]) -> Iterator[None]:
    """A check that fails ends the block, and `fall_back` is told why."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        fall_back(reason_for(error))


def or_plain(part: str, mode: str) -> AbstractContextManager[None]:
    def fall_back(reason: str) -> None:
        if mode == "on":
            raise UserError(f"train.packing is on, but the model can't use {part}: {reason}.")
        console.note(f"taking the plain path in place of {part}, which the model can't use: {reason}.")

    return failing_to(fall_back)


def check_config(config: Any, longest: int, budget: int) -> None:
    """What only shows in long rows, which a short probe can't see."""
    unknown = mixers.unknown_layers(config)
    if unknown:
        raise Unsupported(f"it has {min(unknown)} layers")
    check_length(config, longest, budget)


def check_length(config: Any, longest: int, budget: int) -> None:
    """`longest` is of one sequence, and `budget` of a packed row."""
    if getattr(config, "attn_temperature_tuning", False) and max(longest, budget) >= config.floor_scale:
        raise Unsupported(f"its attention changes after {config.floor_scale} tokens of a row")
    _check_rope(config, longest)


def _check_rope(config: Any, longest: int) -> None:
    given = getattr(config, "rope_parameters", None) or {}
    for rope in (given, *(nested for nested in given.values() if isinstance(nested, dict))):
        kind = str(rope.get("rope_type"))
        if kind != "longrope" and "dynamic" not in kind:
            continue
        original = rope.get("original_max_position_embeddings") if kind == "longrope" else None
        limit = original or config.max_position_embeddings
        if longest > limit:
            raise Unsupported(f"past {limit} tokens its {kind} RoPE depends on the longest example in a pass")


def tolerance(model: Any, dtype: torch.dtype) -> float:
    dtypes = {dtype, *(weight.dtype for weight in model.parameters())}
    return max(TOLERANCE.get(dtype, 0.0) for dtype in dtypes)


def gaps(expected: Tensor, actual: Tensor) -> Tensor:
    """For each token, the difference between two sets of logits as a share of the first's spread."""
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1).clamp_min(1e-20)
    difference = actual - expected
    return (difference - difference.mean(-1, keepdim=True)).norm(dim=-1) / spread


@contextmanager
def embeddings_as_leaves(model: Any) -> Iterator[list[Tensor]]:
    """Collect what the input embeddings give, as tensors at which a gradient can be taken."""
    embedded: list[Tensor] = []

    def watch(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        yield embedded


class Probe:
    """A few short examples, on which a path must give what the stock model does."""

    def __init__(self, model: Any, data: Iterable[Example], dtype: torch.dtype, longest: int) -> None:
        self.model = model
        self.tolerance = tolerance(model, dtype)
        # Real text, since a model's response to random tokens is chaotic enough to magnify rounding.
        starts = [example.text_ids[:48] for example in islice(data, 4)]
        text = np.resize(np.concatenate(starts), 48)
        other = np.where(text[8:] == text[:40], text[8:] ^ 1, text[8:]) % embeddings.size(model)
        # One that shares nothing, a text, and branches off that text behind a long and a short shared prefix.
        rows = [other[:7], text[:12], np.r_[text[:8], other[8:11]], np.r_[text[:2], other[2:9]]]
        self.examples = [Example(row[: max(longest, 3)]) for row in rows]
        if model.config.is_encoder_decoder:
            pairs = zip(reversed(self.examples), self.examples, strict=True)
            self.examples = [Example(target.input_ids, encoder_ids=source.input_ids) for source, target in pairs]
        self._stock: dict[int, Tensor] = {}

    def stock_logits(self) -> Tensor:
        scorer = Scorer(self.model, ForwardPath())
        with scorer.mode(training=False):
            return scorer.call(packing.rectangle(self.examples[:1])).logits

    @torch.no_grad()
    def check_agreement(self, path: ForwardPath, batch: packing.Batch) -> None:
        """Each token's logits must be those that the stock model gives for its example alone."""
        expected = torch.cat([self._alone(example) for example in batch.examples])
        by_example = gaps(expected, self._logits(path, batch)).split([example.targets for example in batch.examples])
        self.check_gap(float(torch.stack([part.mean() for part in by_example]).max()), expected)

    def check_gap(self, largest: float, expected: Tensor) -> None:
        # A model that gives NaN by itself is no fault of the path, and the first step reports it.
        for gap in ranks.gather(largest if expected.isfinite().all() else 0.0):
            if not gap <= self.tolerance:
                raise Unsupported(f"its logits differ by {gap:.2g} of their size")

    def check_isolation(self, path: ForwardPath) -> None:
        """The last example's loss must have a gradient of exactly zero at every token that isn't its own.

        Changing the other tokens would test the same, but also change the rounding in experts and int8 layers.
        """
        batch = packing.tree(self.examples)
        scorer = Scorer(self.model, path)
        with scorer.mode(training=False), embeddings_as_leaves(self.model) as embedded:
            [gradient] = torch.autograd.grad(self._loss_of_last(scorer, batch), embedded[0])
        others = np.setdiff1d(np.arange(batch.input_ids.size), batch.predictors[-self.examples[-1].targets :])
        if any(ranks.gather(bool(gradient.flatten(0, 1)[others].nan_to_num(0.0).any()))):
            raise Unsupported("one example's tokens reach another's")

    def _loss_of_last(self, scorer: Scorer, batch: packing.Batch) -> Tensor:
        return scorer(batch).by_example()[-1].sum()

    def _scorer(self, path: ForwardPath) -> Scorer:
        return Scorer(self.model, path)

    def _alone(self, example: Example) -> Tensor:
        if id(example) not in self._stock:
            self._stock[id(example)] = self._logits(ForwardPath(), packing.rectangle([example]))
        return self._stock[id(example)]

    def _logits(self, path: ForwardPath, batch: packing.Batch) -> Tensor:
        scorer = self._scorer(path)
        with scorer.mode(training=False):
            states = scorer.states(batch)[0][batch.predictors]
        return path.head.finish(path.head.layer(states)) if path.head else states.float()
