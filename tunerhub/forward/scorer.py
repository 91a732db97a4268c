"""Per-token log-probabilities of a micro-batch, on the packed path or the plain one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunerhub.cpu import products
from tunerhub.data import packing
from tunerhub.data.examples import Example, sequences_of
from tunerhub.data.packing import Batch, Index
from tunerhub.forward import activations, adapters, attention, int8, recomputing, sdpa
from tunerhub.forward.head import Head, intercepted, pick
from tunerhub.models.placement import sent

# Most of an adapted model's modules are of these types, which nothing here changes.
_PLAIN = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.Identity, nn.Dropout, nn.Linear}


@dataclass(frozen=True)
class Route:
    """How a model is run. The start-up probe decides."""

    packed: bool = False
    head: Head | None = None
    """With None, the model computes its own logits, for every position."""
    alone: bool = False
    """Each example gets a pass of its own, because even padding changes the model's output."""
    lean: bool = False
    """Adapters are added in place, and activations that are cheap to make again are not kept."""
    lanes: int = 1
    """How many passes may run at once, each on one core."""

    def __str__(self) -> str:
        layout = "packed path" if self.packed else "plain path, an example a pass" if self.alone else "plain path"
        return layout + ("" if self.packed == bool(self.head) else ", chunked head" if self.head else ", whole head")


@dataclass(frozen=True)
class Scores:
    """What a trainer builds its loss from."""

    examples: Sequence[Example]
    log_probs: Tensor
    """The log-probability of each target token, example after example, in fp32."""
    router_loss: Tensor | None = None
    hits: Tensor | None = None
    """In an evaluation, 1 for each target that is the likeliest token, and else 0."""

    def by_example(self) -> Sequence[Tensor]:
        return self.log_probs.split([example.targets for example in self.examples])

    def by_side(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """For preference pairs: each one's chosen tokens, and each one's rejected tokens."""
        parts = self.log_probs.split([side.targets for side in sequences_of(self.examples)])
        return parts[::2], parts[1::2]


class Scorer(nn.Module):
    def __init__(self, model: nn.Module, route: Route, router_loss: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.route, self.router_loss = route, router_loss
        self.budget = packing.Budget(1, 1)
        """This rank's. It is lowered if the device runs out of memory."""
        self.agreed_budget = self.budget
        """The same on all ranks, for whatever they must plan alike."""
        self.recompute_above: float = math.inf
        """A training pass of more tokens than this uses gradient checkpointing."""
        self._attention = attention.Switch(model)
        self._recomputing = self._watched = False

    def micro_batches(self, examples: Sequence[Example]) -> list[Batch]:
        if self.route.packed:
            return packing.packed(examples, self.budget)
        return packing.padded(examples, 0 if self.route.alone else self.budget.usual)

    @contextmanager
    def mode(self, training: bool) -> Iterator[None]:
        """Forward and backward passes go inside. Outside, the model is an ordinary one in eval mode."""
        with ExitStack() as stack:
            _set_training(self, modules := _modules_in(self), training)
            layers = [module for module in modules if type(module) not in _PLAIN]
            self._recomputing = any(vars(layer).get("gradient_checkpointing") for layer in layers)
            stack.callback(_set_training, self, modules, False)
            stack.enter_context(sdpa.steered())
            stack.enter_context(int8.keeping_no_inputs(layers))
            if self.route.packed:
                stack.enter_context(self._attention.installed())
            if self.route.lean:
                stack.enter_context(adapters.added_in_place(layers))
            if self.route.lean and products.are_faster() and self.model.device.type == "cpu":
                stack.enter_context(products.through_openblas(modules))
            if self.route.lean and training and self.recompute_above:
                self._watched = True
                stack.callback(setattr, self, "_watched", False)
                stack.enter_context(activations.watched(layers))
            yield

    def set_recomputing(self, wanted: bool) -> None:
        """Turn gradient checkpointing on or off, between passes."""
        if wanted != self._recomputing:
            (recomputing.turn_on if wanted else recomputing.turn_off)(self.model)
        self._recomputing = wanted

    def forward(self, batch: Batch) -> Scores:
        apart = self.route.alone and len(batch.input_ids) > 1  # Even a pair's sides may not be padded to match.
        parts = [packing.rectangle([side]) for e in batch.examples for side in e.sides] if apart else [batch]
        rows, outputs = zip(*map(self._scored, parts), strict=True)
        log_probs, *hits = torch.cat(rows).unbind(1)
        router_loss = torch.stack([output.aux_loss for output in outputs]).mean() if self.router_loss else None
        return Scores(batch.examples, log_probs, router_loss, *hits)

    def _scored(self, batch: Batch) -> tuple[Tensor, Any]:
        # Examples that share a prefix also share the targets inside it.
        pairs, spread = np.unique(np.stack([batch.predictors, batch.targets]), axis=1, return_inverse=True)
        states, output = self.states(batch)
        predictors, targets = sent(pairs, states.device)
        chosen = states.index_select(0, predictors)
        rows = self.route.head.scores(chosen, targets) if self.route.head else pick(chosen.float(), targets)
        return rows.index_select(0, sent(spread.ravel(), rows.device)), output

    def states(self, batch: Batch) -> tuple[Tensor, Any]:
        """For each position of the batch, the head's input if the route has a head, else the logits."""
        if self.route.head is None:
            output = self.call(batch)
            # A tuner may put virtual tokens in front.
            return output.logits[:, -batch.input_ids.shape[1] :].flatten(0, 1), output
        with intercepted(self.route.head.layer) as seen:
            output = self.call(batch)
        if len(seen) != 1 or seen[0].shape[:-1] != batch.input_ids.shape:
            raise attention.Unsupported("its head is not called once, on every position")
        return seen[0].flatten(0, 1), output

    def call(self, batch: Batch) -> Any:
        device = next(self.model.get_input_embeddings().parameters()).device
        inputs = {name: sent(array, device) for name, array in _inputs(batch).items()}
        options = {"use_cache": False, **({"output_router_logits": True} if self.router_loss else {})}
        with (
            attention.laid_out(batch.segments) if batch.segments else nullcontext(),
            activations.remade_when_cheap() if self._watched and not self._recomputing else nullcontext(),
            recomputing.without_cached_casts(device) if self._recomputing else nullcontext(),
        ):
            return self.model(**inputs, **options)


def _modules_in(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` also builds each one's name, which takes several times as long while the device waits."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return list(dict.fromkeys(found))


def _set_training(root: nn.Module, modules: Sequence[nn.Module], training: bool) -> None:
    """`root.train` takes as long as a small pass, so it is called only where a module has its own."""
    kinds = {type(module) for module in modules}
    models = {kind for kind in kinds if issubclass(kind, PreTrainedModel)}
    if {kind.train for kind in kinds} - {nn.Module.train, PreTrainedModel.train} or any(
        getattr(module, "use_kernels", False) for module in modules if type(module) in models
    ):
        root.train(training)
    else:
        for module in modules:
            vars(module)["training"] = training


def _inputs(batch: Batch) -> dict[str, Index]:
    if batch.positions is not None:
        # Without the mask of ones, transformers would read the positions as a packing of its own.
        ones = np.ones_like(batch.input_ids)
        return {"input_ids": batch.input_ids, "attention_mask": ones, "position_ids": batch.positions}
    mask = _mask([len(sequence.model_ids) for sequence in sequences_of(batch.examples)])
    if batch.encoder_ids is None:
        return {"input_ids": batch.input_ids, "attention_mask": mask}
    return {
        "input_ids": batch.encoder_ids,
        "attention_mask": _mask([len(example.encoder_ids) for example in batch.examples]),
        "decoder_input_ids": batch.input_ids,
        "decoder_attention_mask": mask,
    }


def _mask(lengths: list[int]) -> Index:
    """From the lengths, since the padding token may be EOS."""
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
