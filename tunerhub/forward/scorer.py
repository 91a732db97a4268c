"""The scores of a micro-batch, on the packed path or the plain one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunerhub.cpu import products
from tunerhub.data import packing
from tunerhub.data.examples import TOKEN_TYPES, sequences_of
from tunerhub.data.packing import Batch, Index
from tunerhub.errors import RunError, UserError, cause
from tunerhub.forward import activations, attention, images, last_layer, linears, mixers, recomputing, sdpa, unfolding
from tunerhub.forward.head import Head, intercepted
from tunerhub.forward.images import Shown, Vision
from tunerhub.forward.last_layer import LastLayer
from tunerhub.forward.liger import Kernel
from tunerhub.forward.mixers import Mixing
from tunerhub.forward.readout import LOG_PROBS, Readout, Scores
from tunerhub.forward.replacing import replaced
from tunerhub.models import parts
from tunerhub.models.placement import sent

# Most of an adapted model's modules are of these types, which nothing here changes.
_PLAIN = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.Identity, nn.Dropout, nn.Linear}


@dataclass(frozen=True)
class ForwardPath:
    """How a model is run. The start-up probe decides."""

    packed: bool = False
    head: Head | None = None
    """With None, the model computes its own logits: for every position, or as a classifier for each sequence."""
    unpadded: bool = False
    """Each example gets a pass of its own, because even padding changes the model's output."""
    saves_memory: bool = False
    """Linear layers and adapters take the cheaper way, and activations that are cheap to make again are not kept."""
    sees: bool = False
    """It has been tried with images too."""
    mixing: Mixing | None = None
    """On the packed path, that the model has layers other than attention that mix tokens."""
    last_layer: LastLayer | None = None
    """On the packed path, what runs only at the positions that predict a target."""
    kernels: Sequence[Kernel] = ()

    def __str__(self) -> str:
        if self.packed:
            return "packed path" if self.head else "packed path, whole head"
        layout = "plain path, an example a pass" if self.unpadded else "plain path"
        return f"{layout}, chunked head" if self.head else layout


class Scorer:
    """Runs a model on a path."""

    def __init__(self, model: Any, path: ForwardPath, router_loss: bool = False, vision: Vision | None = None) -> None:
        self.model, self.path, self.router_loss, self.vision = model, path, router_loss, vision
        self._classifies = parts.classifies(model.config)
        self._has_cache = not self._classifies or hasattr(model.config.get_text_config(), "use_cache")
        self._attention = attention.Switch(model)
        self._mixing = path.mixing if path.packed else None
        self._mixers = unfolding.Switch(mixers.find(model) if self._mixing else ())
        self._last_layer = path.last_layer if path.packed else None
        # It would not be by our means, which keep the row's layout for a layer's second run.
        if (self._mixing or self._last_layer) and _is_recomputing(model.modules()):
            recomputing.turn_off(model)
        self._changes_products = self._device.type == "cpu" and products.are_slow()
        self._recomputing = False
        self._remakes_activations = False

    @property
    def _device(self) -> torch.device:
        return next(self.model.get_input_embeddings().parameters()).device

    @contextmanager
    def mode(self, training: bool, always_recomputes: bool = False) -> Iterator[None]:
        """Forward and backward passes go inside. Outside, the model is an ordinary one in eval mode."""
        modules = _modules_in(self.model)
        layers = [module for module in modules if type(module) not in _PLAIN]
        self._recomputing = _is_recomputing(layers)
        self._remakes_activations = training and self.path.saves_memory and not always_recomputes
        with ExitStack() as stack:
            _set_training(self.model, modules, training)
            stack.callback(_set_training, self.model, modules, False)
            stack.enter_context(sdpa.steered())
            stack.enter_context(self._mixers.installed())
            stack.enter_context(activations.keeping_no_int8_inputs(layers))
            if self.vision:
                stack.enter_context(self.vision.installed())
            if self.path.packed and (not self._mixing or self._mixing.attends):
                stack.enter_context(self._attention.installed())
            if self.path.saves_memory:
                stack.enter_context(replaced(linears.forwards(modules if self._changes_products else layers)))
            if self._last_layer:
                stack.enter_context(self._last_layer.installed())
            for kernel in self.path.kernels:
                stack.enter_context(kernel.installed())
            if self._remakes_activations:
                stack.enter_context(activations.watched(layers))
            yield

    def set_recomputing(self, wanted: bool) -> None:
        """Turn gradient checkpointing on or off, between passes."""
        if wanted and not self._recomputing:
            recomputing.turn_on(self.model)
            if self.vision:  # With that hook, the backward pass would go through a frozen tower.
                self.model.disable_input_require_grads()
        elif self._recomputing and not wanted:
            recomputing.turn_off(self.model)
        self._recomputing = wanted

    def __call__(self, batch: Batch, readout: Readout = LOG_PROBS) -> Scores:
        return readout.scores(batch.examples, *self.read(batch, readout))

    def read(self, batch: Batch, readout: Readout) -> tuple[Tensor, Tensor | None]:
        """The readout's row for each target, and the router's loss."""
        pieces = [batch]
        if self.path.unpadded and len(batch.input_ids) > 1:  # Even a pair's sides may not be padded to match.
            pieces = [packing.rectangle([side]) for example in batch.examples for side in example.sides]
        if self._classifies:
            return torch.cat([self._classify(piece).float() for piece in pieces]), None
        rows, outputs = zip(*(self._read_part(piece, readout) for piece in pieces), strict=True)
        router_loss = torch.stack([output.aux_loss for output in outputs]).mean() if self.router_loss else None
        return torch.cat(rows), router_loss

    def _classify(self, batch: Batch) -> Tensor:
        return self.path.head.layer(self.states_before_targets(batch)) if self.path.head else self.call(batch).logits

    def _read_part(self, batch: Batch, readout: Readout) -> tuple[Tensor, Any]:
        # Examples that share a prefix also share the targets inside it.
        every = np.stack([batch.predictors, batch.targets])
        pairs, firsts, spread = np.unique(every, axis=1, return_index=True, return_inverse=True)
        inputs = [tensor[firsts] for tensor in readout.inputs(batch.examples)]
        shown = self._shown(batch)
        states, output = self.states(batch, shown)
        predictors, targets = sent(pairs, states.device)
        chosen = states.index_select(0, predictors)
        if self.path.head:
            rows = self.path.head.scores(chosen, targets, readout, inputs)
        else:
            rows = readout.read(chosen.float(), targets, inputs, once=False)
        if shown.idle is not None:
            rows = rows + shown.idle.to(rows.device)
        return rows.index_select(0, sent(spread.ravel(), rows.device)), output

    def _shown(self, batch: Batch) -> Shown:
        if self.vision:
            return self.vision.for_batch(batch, shares=not self.path.unpadded)
        if batch.images:
            raise RunError("an example has images, but none of the run's rows had, so the model is not ready for them.")
        return Shown({})

    def states(self, batch: Batch, shown: Shown | None = None) -> tuple[Tensor, Any]:
        """For each position of the batch, the head's input if the path has a head, else the logits.

        Only those of `batch.predictors` are meant to be read.
        """
        if self.path.head is None:
            output = self.call(batch, shown=shown)
            # A tuner may put virtual tokens in front.
            return output.logits[:, -batch.input_ids.shape[1] :].flatten(0, 1), output
        if self._classifies:  # Its own pooling would look for one sequence in a row.
            output = self.call(batch, parts.without_adapter(self.model).base_model)
            return output.last_hidden_state.flatten(0, 1), output
        with intercepted(self.path.head.layer) as seen:
            output = self.call(batch, shown=shown)
        if len(seen) != 1 or seen[0].shape[:-1] != batch.input_ids.shape:
            raise attention.Unsupported("its head is not called once, on every position")
        return seen[0].flatten(0, 1), output

    def states_before_targets(self, batch: Batch) -> Tensor:
        states, _ = self.states(batch)
        return states.index_select(0, sent(batch.predictors, states.device))

    def call(self, batch: Batch, part: nn.Module | None = None, shown: Shown | None = None) -> Any:
        """The output of the model, or of a part of it that takes the same inputs."""
        device = self._device
        arrays = _inputs(batch)
        if self._classifies and not batch.segments:
            arrays |= _classifier_inputs(batch, arrays["attention_mask"], self.model.config)
        if self._mixing and not self.router_loss:  # A router's loss needs the mask's usual shape.
            # For a mixer's sake transformers reads a mask of two dimensions on the host, which waits for the device.
            arrays["attention_mask"] = arrays["attention_mask"][None]
        shown = shown or self._shown(batch)
        inputs = {name: sent(array, device) for name, array in arrays.items()} | shown.inputs
        options = {"use_cache": False} if self._has_cache else {}
        if self.router_loss:
            options["output_router_logits"] = True
        with (
            last_layer.narrowed_to(last_layer.Positions(batch) if self._last_layer else None),
            images.showing(shown),
            attention.laid_out(batch.segments) if batch.segments else nullcontext(),
            unfolding.laid_out(unfolding.Layout(batch) if self._mixing else None),
            activations.remade_when_cheap() if self._remakes_activations and not self._recomputing else nullcontext(),
            recomputing.without_cached_casts(device) if self._recomputing else nullcontext(),
        ):
            return (self.model if part is None else part)(**inputs, **options)


def compile_blocks(model: nn.Module, device: torch.device) -> None:
    """Equal blocks share their compiled code, and none depends on how a row is packed, so little is compiled."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(2, device=device))
    except RuntimeError as error:
        raise UserError(f"train.compile is on, but torch.compile doesn't work here ({cause(error)}).") from error
    for module in model.modules():
        if type(module).__name__.endswith(("MLP", "RMSNorm")):
            module.compile(dynamic=True)


def _is_recomputing(modules: Iterable[nn.Module]) -> bool:
    return any(vars(module).get("gradient_checkpointing") for module in modules)


def _modules_in(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` also builds each one's name, which takes several times as long while the device waits."""
    modules = [root]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return list(dict.fromkeys(modules))


def _set_training(root: nn.Module, modules: Sequence[nn.Module], training: bool) -> None:
    """`root.train` takes as long as a small pass, so it is called only where a module has its own."""
    kinds = {type(module) for module in modules}
    models = {kind for kind in kinds if issubclass(kind, PreTrainedModel)}
    overrides_train = any(kind.train not in (nn.Module.train, PreTrainedModel.train) for kind in kinds)
    if overrides_train or any(getattr(module, "use_kernels", False) for module in modules if type(module) in models):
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


def _classifier_inputs(batch: Batch, mask: Index, config: Any) -> dict[str, Index]:
    """A decoder finds a row's end by the padding id, and an encoder may be told which of a pair a token is in."""
    inputs = {"input_ids": np.where(mask, batch.input_ids, config.get_text_config().pad_token_id or 0)}
    types = [example.extras.get(TOKEN_TYPES, ()) for example in batch.examples for _ in example.sequences]
    if any(map(len, types)):
        inputs[TOKEN_TYPES] = np.stack([np.pad(row, (0, mask.shape[1] - len(row))) for row in types]).astype(np.int64)
    return inputs


def _mask(lengths: list[int]) -> Index:
    """From the lengths, since the padding token may be EOS."""
    return (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
