"""Writing an export's model files, and proving that they are the model that was trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunerhub import console
from tunerhub.commands.load import Opened
from tunerhub.compat.transformers import keep_soft_caps
from tunerhub.config.layers import Layer, from_python
from tunerhub.errors import RunError
from tunerhub.models.family import length_limit, needed_plugin
from tunerhub.models.placement import DTYPES, Placement
from tunerhub.results import check, merge
from tunerhub.results.model_folder import ModelWriter
from tunerhub.tuners.base import Tuner
from tunerhub.tuners.lora import Lora

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MOST_ROUNDING = 0.25
"""How far rounding may move the logits, as a share of how far training moved them."""


@dataclass(frozen=True)
class Exported:
    what: str
    check: str
    gap: float


@dataclass(frozen=True)
class _Ready:
    """A model as it will be written, and how the trained one behaved."""

    model: Any
    dtype: torch.dtype | None
    """None for an adapter."""
    probe: check.Probe
    trained: check.Behaviour
    lost: str | None = None
    """If rounding took much of the training with it, the figures."""


def write_checked(
    opened: Opened, given: Sequence[Layer], folder: Path, precision: str | None, tolerance: float | None
) -> Exported:
    """`precision` is a whole model's, as --dtype names it. With none, an adapter is written."""
    ready = _keeping_the_training(opened, precision, is_strict=tolerance is None)
    dtype, probe, trained = ready.dtype, ready.probe, ready.trained
    plugin = needed_plugin(opened.family, opened.source, opened.config, opened.tokenizer, adapter=not dtype)
    tuner, description = Tuner() if dtype else opened.tuner, opened.configured.description
    settings, source = opened.settings, opened.source
    ModelWriter(ready.model, probe.preprocessor, tuner, settings, description, source, plugin).write(folder)
    del ready  # Its memory is needed for the copy.

    if plugin or opened.settings.model.trust_remote_code:
        how = f"the plugin {plugin}, which it can't be opened without" if plugin else "the model's own code"
        reopened = Opened(folder, [*given, from_python("the export", {"model.base": None})]).load()
    else:
        how = "stock transformers" if dtype else "stock transformers and peft"
        changed = opened.family.load_config(opened.source) if opened.settings.model.config_overrides else None
        reopened = check.reopen(folder, probe.placement if dtype else opened.tuner.place(probe.placement), changed)
        keep_soft_caps(reopened)
    tolerance = _usual_tolerance(opened, dtype) if tolerance is None else tolerance
    gap = check.compare(trained, probe.of_files(folder, reopened), tolerance)
    what = f"a {'merged' if opened.has_adapter else 'whole'} model in {_NAMES[dtype]}" if dtype else "an adapter"
    said = f"Reopened with {how}, it has the trained model's prompt and stop tokens, and its logits differ by"
    return Exported(what, f"{said} {gap:.2g} of their spread (at most {tolerance:g} passes).", gap)


def _keeping_the_training(opened: Opened, precision: str | None, is_strict: bool) -> _Ready:
    # The training is all in a whole model's own weights, and with no base at hand its loss could not be measured.
    stored = None if opened.has_adapter else opened.config.dtype
    if precision == "auto" and stored == torch.float32 != opened.dtype:
        return _in_fp32(opened)
    usual = stored if stored in _NAMES and opened.dtype != torch.float32 else opened.dtype
    ready = _ready(opened, DTYPES.get(precision, usual) if precision else None)
    if ready.lost and precision == "auto":
        console.note(f"{ready.lost}, so the model is written in fp32.")
        del ready
        return _in_fp32(opened)
    if ready.lost and is_strict:
        raise RunError(f"{ready.lost}, so nothing was written. Leave out --dtype, or accept that with --tolerance.")
    return ready


def _in_fp32(opened: Opened) -> _Ready:
    opened.device = torch.device("cpu")  # The accelerator was chosen for a model of half the size.
    return _ready(opened, torch.float32)


def _ready(opened: Opened, dtype: torch.dtype | None) -> _Ready:
    # On a CPU, weights are merged in fp32, so that they are rounded once.
    opened.dtype = torch.float32 if opened.device.type == "cpu" else dtype or opened.dtype
    limit = length_limit(opened.config, opened.tokenizer)
    probe = check.Probe(opened.prompter(), limit, Placement(opened.device, opened.dtype))
    model, lost = opened.load(), None
    trained = probe.of_trained(model)
    if dtype and opened.has_adapter:
        model, lost = _merged(opened, model, probe, dtype)
    if dtype and not getattr(model, "is_quantized", False):
        merge.cast(model, dtype)
    return _Ready(model, dtype, probe, trained, lost)


def _merged(opened: Opened, tuned: Any, probe: check.Probe, dtype: torch.dtype) -> tuple[Any, str | None]:
    plain = Lora(opened.tuner.options)
    tuned = merge.mergeable(tuned, lambda base: plain.tune(base, [], opened.source, opened.family), dtype)
    if dtype == torch.float32:
        return merge.merged(tuned), None
    exact = probe.logits(tuned)
    with tuned.disable_adapter():
        effect = check.gap(exact, probe.logits(tuned))
    model = merge.merged(tuned)
    merge.cast(model, dtype)
    merge.cast(model, opened.dtype)  # Computed as before, so that only the weights' rounding shows.
    rounding = check.gap(exact, probe.logits(model))
    if not effect or rounding <= max(_MOST_ROUNDING * effect, check.TOLERANCES[torch.float32]):
        return model, None
    return model, f"rounding to {_NAMES[dtype]} moves the logits by {rounding:.2g}, and all of training by {effect:.2g}"


def _usual_tolerance(opened: Opened, dtype: torch.dtype | None) -> float:
    if dtype and getattr(opened.tuner.options, "bits", None) == 8:
        return check.INT8_TOLERANCE
    return max(check.TOLERANCES[dtype or opened.dtype], check.TOLERANCES[opened.dtype])
