"""The `args.json` beside a model that ms-swift trained, which alone says how its prompts were written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunerhub import console
from tunerhub.compat.swift import templates
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.errors import UserError
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE
from tunerhub.textfile import read_json_object

FILE = "args.json"
_OWN_KEYS = {"model", "template", "system"}
# What ms-swift would take from the file too, with the values that need nothing of us.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "quant_method": ("bnb",),
    "bnb_4bit_quant_type": ("nf4",),
    "bnb_4bit_use_double_quant": (True,),
    "response_prefix": (),
    "external_plugins": ([],),
}


class SavedArguments:
    """The file may be a download, so it can name no code, no file and no template's text."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        try:
            saved = read_json_object(self._path) if self._path.is_file() else {}
        except UserError as error:
            console.warn(f"{error} If it is ms-swift's, the system prompt and the template of training are lost.")
            saved = {}
        self._saved: dict[str, Any] = saved if saved.keys() >= _OWN_KEYS else {}

    @property
    def base(self) -> str | None:
        """As it was typed. An adapter's own config has the path in the cache of the machine that trained it."""
        name = self._saved.get("model")
        if not isinstance(name, str) or Path(name).is_absolute() or Path(name).is_dir():
            return name if isinstance(name, str) else None
        return f"{HUGGING_FACE if self._saved.get('use_hf') else MODELSCOPE}://{name}"

    @property
    def revision(self) -> str | None:
        return str(self._saved.get("model_revision") or "") or None

    @property
    def bits(self) -> int | None:
        return self._saved.get("quant_bits") if self._saved.get("quant_method") == "bnb" else None

    def layers(self, folders: Sequence[Path], trains: bool) -> list[Layer]:
        """`folders` may hold the model's own chat template. A job that `trains` has rows of its own kind."""
        saved = self._saved
        if not saved:
            return []
        for key, neutral in _NEUTRAL.items():
            if saved.get(key) not in (None, *neutral):
                console.warn(f"{self._path}: {key} = {saved[key]!r} can't be honoured, so the answers may differ.")
        nodes = self._prompts(folders) if saved.get("use_chat_template") is not False else {}
        if saved.get("use_chat_template") is False and not trains:
            nodes["preprocessor.type"] = "text"
        elif not trains:  # `swift infer` asks for no reasoning, of a model that can answer either way.
            nodes["preprocessor.template_kwargs.enable_thinking"] = False
        if isinstance(saved.get("rope_scaling"), dict):
            nodes["model.config_overrides"] = {"rope_scaling": saved["rope_scaling"]}
        return [from_python(str(self._path), nodes, Trust.LITERAL)]

    def _prompts(self, folders: Sequence[Path]) -> dict[str, Any]:
        nodes: dict[str, Any] = {}
        try:
            nodes = templates.nodes(str(self._saved["template"]), folders)
        except templates.NoSuchTemplate as error:
            console.warn(f"{self._path}: the template {error}. Until then, prompts are not those of training.")
        if isinstance(self._saved["system"], str):
            nodes["preprocessor.system"] = self._saved["system"]
        return nodes
