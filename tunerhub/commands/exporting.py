"""Writing an export's model files, and proving that they are the model that was trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tunerhub import console
from tunerhub.commands.load import Opened
from tunerhub.config.layers import Layer, from_python
from tunerhub.models.family import ModelFamily, length_limit
from tunerhub.models.placement import DTYPES, Placement
from tunerhub.results import check, merge, prompting
from tunerhub.results.model_folder import ModelWriter
from tunerhub.tuners.base import Tuner
from tunerhub.tuners.lora import Lora

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Exported:
    what: str
    check: str
    gap: float


def write_checked(
    opened: Opened, given: Sequence[Layer], folder: Path, dtype: torch.dtype | None, tolerance: float | None
) -> Exported:
    """With no dtype, an adapter is written."""
    placement, bits = Placement(opened.device, opened.dtype), getattr(opened.tuner.options, "bits", None)
    probe = check.Probe(opened.prompter(), length_limit(opened.config, opened.tokenizer), placement)
    trained, effect = _write(opened, probe, folder, dtype)
    by_plugin = opened.settings.model.trust_remote_code or (not dtype and type(opened.family) is not ModelFamily)
    if by_plugin:
        reopened = Opened(folder, [*given, from_python("the export", {"model.base": None})]).load()
    else:
        changed = opened.family.load_config(opened.source) if opened.settings.model.config_overrides else None
        reopened = check.reopen(folder, placement if dtype else opened.tuner.place(placement), changed)
    usual = max(check.TOLERANCES[one] for one in (dtype or opened.dtype, opened.dtype))
    usual = check.INT8_TOLERANCE if bits == 8 and dtype else usual
    tolerance = usual if tolerance is None else tolerance
    gap = check.compare(trained, probe.of_files(folder, reopened), tolerance)
    if effect and gap > max(effect / 4, check.TOLERANCES[torch.float32]):
        console.warn(f"rounding moved the logits by {gap:.2g}, and all of training by only {effect:.2g}.")
    what = f"a {'merged' if opened.has_adapter else 'whole'} model in {_NAMES[dtype]}" if dtype else "an adapter"
    how = "its family's own code" if by_plugin else f"stock transformers{'' if dtype else ' and peft'}"
    said = f"Reopened with {how}, it has the trained model's prompt and stop tokens, and its logits differ by"
    return Exported(what, f"{said} {gap:.2g} of their spread (at most {tolerance:g} passes).", gap)


def _write(
    opened: Opened, probe: check.Probe, folder: Path, dtype: torch.dtype | None
) -> tuple[check.Behaviour, float | None]:
    """How the trained model behaves, and how far its adapter moves the logits."""
    model, tuner, effect = opened.load(), opened.tuner, None
    trained = probe.of_trained(model)
    if opened.has_adapter and dtype:
        with model.disable_adapter():
            effect = check.gap(trained.logits, probe.logits(model))
        plain = Lora(opened.tuner.options)
        model = merge.merged(model, lambda base: plain.tune(base, [], opened.source, opened.family), dtype)
    if dtype:
        tuner = Tuner()
        if not getattr(model, "is_quantized", False):
            merge.cast(model, dtype)
    prompting.build_in_defaults(probe.preprocessor)
    description = opened.configured.description
    ModelWriter(model, opened.tokenizer, tuner, opened.settings, description, opened.source).write(folder)
    return trained, effect
