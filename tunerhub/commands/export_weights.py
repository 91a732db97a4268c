"""Writing an export's model files, and proving that they are the model that was trained."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunerhub import console
from tunerhub.build.saved_model import SavedModel
from tunerhub.commands.export_format import Exported, Format, Request
from tunerhub.config.layers import Layer, from_python
from tunerhub.errors import RunError, UserError, some
from tunerhub.export import check, merge, unloaded
from tunerhub.export.image_check import ImageProbe
from tunerhub.export.weight_files import WholeModel
from tunerhub.libraries.transformers import keep_soft_caps
from tunerhub.models import padding, streaming
from tunerhub.models.family import ModelFamily
from tunerhub.models.placement import DTYPES
from tunerhub.models.quantised import protect_four_bits
from tunerhub.models.source import are_other_weights, find_model
from tunerhub.runs.folder import RunFolder
from tunerhub.textfile import read_json_object
from tunerhub.tuners import rslora
from tunerhub.tuners.lora import Lora

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MOST_ROUNDING = 0.25
"""How far rounding may move the logits, as a share of how far training moved them."""


@dataclass(frozen=True)
class Ready:
    """A model as it will be written, and how the trained one behaved."""

    model: Any
    dtype: torch.dtype | None
    """None for an adapter."""
    probe: check.Probe
    trained: check.Behaviour
    lost: str | None = None
    """If rounding took much of the training with it, the figures."""


class Safetensors(Format):
    """A folder that transformers opens, or peft."""

    @classmethod
    def check_flags(cls, request: Request) -> None:
        if request.quantize:
            raise UserError("--quantize is for --format gguf. Add that, or choose a precision with --dtype.")

    def __init__(self, request: Request, saved: SavedModel, given: Sequence[Layer]) -> None:
        super().__init__(request, saved, given)
        self.is_whole = request.merge or not saved.has_adapter
        if request.dtype != "auto" and not self.is_whole:
            raise UserError("--dtype is for a whole model, but an adapter is exported as it was trained. Add --merge.")

    def write(self, folder: Path) -> Exported:
        precision = self.request.dtype if self.is_whole else None
        return _write_checked(self.saved, self.given, folder, precision, self.request.tolerance)


def _write_checked(
    saved: SavedModel, given: Sequence[Layer], folder: Path, precision: str | None, tolerance: float | None
) -> Exported:
    """`precision` is a whole model's, as --dtype names it. With none, an adapter is written."""
    with placing(saved):
        ready = _in_safe_precision(saved, precision, is_strict=tolerance is None)
        dtype, probe, trained = ready.dtype, ready.probe, ready.trained
        _write(saved, ready, folder)
        del ready  # Under a device map, its memory is needed for the copy.
        how, reopened = _reopen(saved, given, folder, is_whole=bool(dtype))
        tolerance = usual_tolerance(saved, dtype) if tolerance is None else tolerance
        gap = check.compare(trained, probe.of_files(folder, reopened), tolerance)
    kind = "merged" if saved.has_adapter else "whole"
    what = f"a {kind} model in {_NAMES[dtype]}" if dtype else "an adapter"
    same = "labels and tokens" if saved.classifies else "prompt and stop tokens"
    same += ", with an image and without" if saved.asks_about_images else ""
    said = f"Reopened with {how}, it has the trained model's {same}, and its logits differ by"
    return Exported(what, f"{said} {gap:.2g} of their spread (at most {tolerance:g} passes).", gap)


@contextmanager
def placing(saved: SavedModel) -> Iterator[None]:
    """Unless a device map says where the weights go, they stay in their files, and the CPU reads one at a time."""
    if saved.settings.model.device_map:
        yield
        return
    device, dtype = saved.engine.device, saved.engine.dtype
    saved.engine.device = streaming.CPU
    try:
        with streaming.streamed(quantise_on=device):
            yield
    finally:
        saved.engine.device, saved.engine.dtype = device, dtype  # The card's sample is for those.


def _write(saved: SavedModel, ready: Ready, folder: Path) -> None:
    tuner = WholeModel(_unloaded_tensors(saved, ready.model)) if ready.dtype else saved.tuner
    saved.build_writer(ready.model, ready.probe.preprocessor, tuner).write(folder)
    if not ready.dtype:
        rslora.fold(folder, ready.model)


def _unloaded_tensors(saved: SavedModel, model: Any) -> dict[str, torch.Tensor]:
    """Those that transformers never loads, from the model's folder, that which full tuning made it from, and so on."""
    if type(saved.family).load_model is not ModelFamily.load_model:
        return {}  # Such a family gives the tensors other names, and accounts for them all.
    if saved.classifies:
        return {}  # They would be the base's own head.
    kept: dict[str, torch.Tensor] = {}
    folder: Path | None = saved.source.base.folder
    seen = set()
    while folder and folder not in seen:
        seen.add(folder)
        kept = unloaded.tensors(folder, model) | kept
        run = RunFolder.behind(str(folder))
        folder = _began_with(run, saved.source.config.get("model_type")) if run else None
    if kept:
        console.note(f"the export keeps the base's {some(sorted(kept), 2)}, which transformers never loads or trains.")
    return kept


def _began_with(run: RunFolder, model_type: object) -> Path | None:
    """No weights are downloaded for this."""
    config = run.saved_config()
    began = config.model
    if not began.name:
        return None
    checkpoint = run.checkpoints.newest(verify=False)
    then = checkpoint.manifest.signature.contents.get("model.name") if checkpoint else None
    with suppress(UserError):
        base = find_model(began.name, began.revision, "model.name", config.hub)
        is_same_kind = read_json_object(base.folder / "config.json").get("model_type") == model_type
        if is_same_kind and unloaded.weight_files(base.folder) and not are_other_weights(then or "", base.identity()):
            return base.folder
    console.note(
        f"{began.name}, which {run.path} began with, is no longer at hand as it was. If it had tensors that "
        "transformers never loads, such as mtp, the export lacks them."
    )
    return None


def _reopen(saved: SavedModel, given: Sequence[Layer], folder: Path, is_whole: bool) -> tuple[str, Any]:
    """What opens the written files, in words, and the model that it makes of them."""
    gc.collect()
    options = saved.settings.model
    plugin = saved.needed_plugin(as_adapter=not is_whole)
    if plugin or options.trust_remote_code:
        again = SavedModel(folder, [*given, from_python("the export", {"model.base": None})])
        again.engine = saved.engine
        how = f"the plugin {plugin}, which it can't be opened without" if plugin else "the model's own code"
        return how, again.load()
    placement = saved.placement
    changed = saved.family.load_config(saved.source) if options.config_overrides else None
    model = check.reopen(folder, placement if is_whole else saved.tuner.place(placement), options.device_map, changed)
    keep_soft_caps(model)
    protect_four_bits(model)
    return "stock transformers" if is_whole else "stock transformers and peft", model


def _in_safe_precision(saved: SavedModel, precision: str | None, is_strict: bool) -> Ready:
    """The model in a precision whose rounding does not undo its training."""
    # The training is all in a whole model's own weights, and with no base at hand its loss could not be measured.
    stored = None if saved.has_adapter else saved.model_config.dtype
    if precision == "auto" and stored == torch.float32 and saved.engine.dtype != torch.float32:
        return made_ready(saved, torch.float32)
    usual = stored if stored in _NAMES and saved.engine.dtype != torch.float32 else saved.engine.dtype
    if usual == torch.float16 and saved.settings.model.dtype == "auto" and saved.model_config.dtype == torch.bfloat16:
        usual = torch.bfloat16  # This device has no bf16, but the model may need its range wherever it goes.
    ready = made_ready(saved, DTYPES.get(precision, usual) if precision else None)
    if ready.lost and precision == "auto":
        console.note(f"{ready.lost}, so the model is written in fp32.")
        del ready
        return made_ready(saved, torch.float32)
    if ready.lost and is_strict:
        raise RunError(f"{ready.lost}, so nothing was written. Leave out --dtype, or accept that with --tolerance.")
    return ready


def made_ready(saved: SavedModel, dtype: torch.dtype | None, context: int | None = None) -> Ready:
    """`context` is the most tokens that the written model takes, if that is not the trained one's limit."""
    # On a CPU all is computed in fp32, so that the check sees the weights' rounding and no other.
    saved.engine.dtype = torch.float32 if saved.engine.device.type == "cpu" else dtype or saved.engine.dtype
    make_probe = ImageProbe if saved.asks_about_images else check.probe_for
    probe = make_probe(saved.prompter(), context or saved.length_limit, saved.placement)
    model = saved.load()
    lost = None
    if dtype and any(weight.is_meta for weight in model.parameters()):
        raise UserError("model.device_map left some weights offloaded. Without it, an export needs little memory.")
    trained = probe.of_trained(model)
    if dtype and saved.has_adapter:
        model, lost = _merged(saved, model, probe, trained.logits, dtype)
        if saved.has_grown and not saved.classifies:
            padding.add_rows(model)
    if dtype and not getattr(model, "is_quantized", False):
        merge.cast(model, dtype)
    return Ready(model, dtype, probe, trained, lost)


def _merged(
    saved: SavedModel, trained: Any, probe: check.Probe, logits: torch.Tensor, dtype: torch.dtype
) -> tuple[Any, str | None]:
    """`logits` are the trained model's."""
    plain = Lora(saved.tuner.options)
    tuned = merge.mergeable(trained, lambda base: plain.tune(base, [], saved.source, saved.family), dtype)
    if dtype == torch.float32:
        return merge.merged(tuned), None
    exact = logits if tuned is trained else probe.logits(tuned)
    with tuned.disable_adapter():
        effect = check.gap(exact, probe.logits(tuned))
    model = merge.merged(tuned)
    merge.cast(model, dtype)
    merge.cast(model, saved.engine.dtype)  # Computed as before, so that only the weights' rounding shows.
    rounding = check.gap(exact, probe.logits(model))
    if not effect or rounding <= max(_MOST_ROUNDING * effect, check.TOLERANCES[torch.float32]):
        return model, None
    return model, f"rounding to {_NAMES[dtype]} moves the logits by {rounding:.2g}, and all of training by {effect:.2g}"


def usual_tolerance(saved: SavedModel, dtype: torch.dtype | None) -> float:
    if dtype and getattr(saved.tuner.options, "bits", None) == 8:
        return check.INT8_TOLERANCE
    return max(check.TOLERANCES[dtype or saved.engine.dtype], check.TOLERANCES[saved.engine.dtype])
