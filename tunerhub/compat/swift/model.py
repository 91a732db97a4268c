"""The flags that say how a model is loaded and how its prompts are written, for training and for using it alike."""

import os
from collections.abc import Iterator
from pathlib import Path

from tunerhub import hub
from tunerhub.compat.swift import templates
from tunerhub.compat.swift.flags import Flags, Nodes, json_object, switch
from tunerhub.compat.swift.table import DTYPES
from tunerhub.errors import UserError, some
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE
from tunerhub.textfile import read_json_object, read_text

_IMAGE_SIZES = ("MIN_PIXELS", "IMAGE_MIN_TOKEN_NUM", "IMAGE_FACTOR", "MAX_NUM", "INPUT_SIZE")
_KNOWN_KWARGS = ("MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "ROOT_IMAGE_DIR", *_IMAGE_SIZES)


def hub_name(flags: Flags) -> str:
    try:
        by_variable = switch(os.environ.get("USE_HF") or "0")
    except ValueError as error:
        flags.refuse("USE_HF", str(error))
        by_variable = False
    return HUGGING_FACE if flags["use_hf"] or by_variable else MODELSCOPE


def secrets(flags: Flags) -> dict[str, str]:
    """As the variables that hold them, so that no config does."""
    variable = "HF_TOKEN" if hub_name(flags) == HUGGING_FACE else "MODELSCOPE_API_TOKEN"
    return {variable: flags["hub_token"]} if flags["hub_token"] else {}


def loading(flags: Flags) -> Nodes:
    nodes = {"hub": hub_name(flags), **flags.nodes("model_revision")}
    for name, paths in (("model", [flags["model"]]), ("adapters", flags["adapters"])):
        for path in filter(None, paths):
            _check_run(flags, name, path.rpartition("=")[2])
    for key in flags["model_kwargs"] or ():
        if key.upper() not in _KNOWN_KWARGS:
            flags.refuse("model_kwargs", f"tunerhub has no setting for {key!r}")
    mixed = [name for name in ("bf16", "fp16") if flags.has(name) and flags[name]]
    if len(mixed) > 1:
        flags.refuse("fp16", "--bf16 is true too")
    dtype = mixed[0] if mixed else DTYPES.get(flags["torch_dtype"] or flags["bnb_4bit_compute_dtype"])
    if dtype:
        nodes["model.dtype"] = dtype
    if flags["device_map"]:
        nodes |= _device_map(flags)
    if flags["rope_scaling"] and "factor" not in flags["rope_scaling"]:
        flags.refuse("rope_scaling", "give its `factor` too")
    elif flags["rope_scaling"]:
        nodes["model.config_overrides"] = {"rope_scaling": flags["rope_scaling"]}
    return nodes


def _check_run(flags: Flags, name: str, typed: str) -> None:
    """For the paths that habit would type, since ms-swift's folders are laid out otherwise."""
    folder, _, last = typed.rstrip("/").rpartition("/")
    if last.startswith("checkpoint-") and not os.path.lexists(typed) and os.path.isfile(f"{folder}/summary.json"):  # noqa: PTH113
        flags.refuse(
            name, f"a run of tunerhub's has no {last}. Name the run itself, {folder}, or one in its checkpoints/"
        )
    elif os.path.isdir(typed) and not any(Path(typed).glob("*config.json")):  # noqa: PTH112
        runs = sorted(file.parent.name for file in Path(typed).glob("v*/summary.json"))
        if runs:
            flags.refuse(name, f"{typed} holds runs. Name one of them: {some(runs)}")


def _device_map(flags: Flags) -> Nodes:
    given = flags["device_map"]
    if given.partition(":")[0] in ("cpu", "cuda", "mps", "npu"):
        return {"train.device": given}
    try:
        return {"model.device_map": given if given.isidentifier() else json_object(given)}
    except ValueError as error:
        flags.refuse("device_map", str(error))
        return {}


def quantisation(flags: Flags) -> Nodes:
    if flags.has("quant_method") != flags.has("quant_bits"):
        flags.refuse(
            "quant_method" if flags.has("quant_method") else "quant_bits", "--quant_method and --quant_bits go together"
        )
    is_whole = flags["quant_method"] and flags["quant_bits"]
    return {"tuner.type": "qlora", "tuner.bits": int(flags["quant_bits"])} if is_whole else {}


def prompts(flags: Flags, generates: bool) -> Nodes:
    nodes = _template(flags) if flags["template"] else {}
    if generates:
        nodes[templates.THINKING] = flags.get("enable_thinking", False)
    system = flags["system"]
    if system is not None:
        try:
            is_file = system.lower().endswith(".txt")
            text = read_text(Path(system).expanduser()) if is_file else system.replace("\\n", "\n")
            nodes["preprocessor.system"] = text
        except UserError as error:
            flags.refuse("system", str(error).removesuffix("."))
    return nodes | _images(flags)


def _template(flags: Flags) -> Nodes:
    try:
        return templates.nodes(flags["template"], _folders(flags))
    except templates.NoSuchTemplate as error:
        flags.refuse("template", f"{error} in its place")
        return {}


def _folders(flags: Flags) -> Iterator[Path]:
    """Those that may describe the model. A hub is asked only once they are needed."""
    for name in filter(None, (flags["model"], *flags["adapters"])):
        revision = flags["model_revision"] if name == flags["model"] else None
        folder = hub.locate(name, revision, "--model", hub_name(flags)).folder
        yield from (folder, folder / "model")


def _images(flags: Flags) -> Nodes:
    for name in filter(flags.variable, _IMAGE_SIZES):
        flags.refuse(name, "an image's size is the model's own choice, up to MAX_PIXELS")
    limits = [flags["max_pixels"], _count(flags, "MAX_PIXELS")]
    if tokens := _count(flags, "IMAGE_MAX_TOKEN_NUM"):
        limits.append(tokens * _pixels_in_token(flags))
    return {"preprocessor.max_pixels": min(filter(None, limits))} if any(limits) else {}


def _count(flags: Flags, variable: str) -> int:
    text = flags.variable(variable) or "0"
    if not text.isdecimal():
        flags.refuse(variable, f"expected a whole number, but got {text!r}")
    return int(text) if text.isdecimal() else 0


def _pixels_in_token(flags: Flags) -> int:
    """0 for a model that doesn't see as Qwen's do, on which the variable has no effect in ms-swift either."""
    file = next(filter(Path.is_file, (folder / "config.json" for folder in _folders(flags))), None)
    if file is None:
        flags.refuse("IMAGE_MAX_TOKEN_NUM", "it needs --model, whose config.json tells the pixels in a token")
        return 0
    vision = read_json_object(file).get("vision_config") or {}
    return int(vision.get("patch_size", 14) * vision.get("spatial_merge_size", 0)) ** 2
