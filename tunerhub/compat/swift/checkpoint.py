"""The `args.json` beside a model that ms-swift trained, which alone says how its prompts were written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunerhub import console
from tunerhub.compat.swift import templates
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.errors import UserError, brief
from tunerhub.hub.names import HUGGING_FACE, MODELSCOPE
from tunerhub.textfile import read_json_object

_OWN_KEYS = {"model", "template", "system"}
# What else ms-swift takes from the file, with the value that needs nothing of us.
_NEUTRAL = {
    "task_type": "causal_lm",
    "quant_method": "bnb",
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "response_prefix": None,
    "external_plugins": [],
}


class SavedArguments:
    """The file may be a download, so it can name no code, no file and no template's text."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "args.json"
        try:
            saved = read_json_object(self._path) if self._path.is_file() else {}
        except UserError as error:
            console.warn(f"{error} If it is ms-swift's, the system prompt and the template of training are lost.")
            saved = {}
        self._saved: dict[str, Any] = saved if saved.keys() >= _OWN_KEYS else {}

    def base(self) -> tuple[str, str | None] | None:
        """The base as it was typed, and its revision. An adapter's own config has a path in some machine's cache."""
        name, revision = self._saved.get("model"), self._saved.get("model_revision")
        if not isinstance(name, str):
            return None
        if name.count("/") == 1 and not name.startswith(("/", ".", "~")) and not Path(name).is_dir():
            name = f"{HUGGING_FACE if self._saved.get('use_hf') else MODELSCOPE}://{name}"
        return name, revision and str(revision)

    @property
    def bits(self) -> int | None:
        return self._saved.get("quant_bits") if self._saved.get("quant_method") == "bnb" else None

    def layers(self, folders: Sequence[Path], trains: bool) -> list[Layer]:
        """`folders` may hold the model's own chat template. A job that `trains` has rows of its own kind."""
        if not self._saved:
            return []
        self._warn_of_the_rest()
        if self._saved.get("use_chat_template") is False:
            nodes: dict[str, Any] = {} if trains else {"preprocessor.type": "text"}
        else:
            nodes = self._prompts(folders, trains)
        if isinstance(self._saved.get("rope_scaling"), dict):
            nodes["model.config_overrides"] = {"rope_scaling": self._saved["rope_scaling"]}
        return [from_python(str(self._path), nodes, Trust.LITERAL)]

    def _prompts(self, folders: Sequence[Path], trains: bool) -> dict[str, Any]:
        nodes: dict[str, Any] = {} if trains else {templates.THINKING: False, **templates.ROWS}
        try:
            nodes |= templates.nodes(str(self._saved["template"]), folders)
        except templates.NoSuchTemplate as error:
            console.warn(f"{self._path}: the template {error}. Without that, prompts are not those of training.")
        if isinstance(self._saved["system"], str):
            nodes["preprocessor.system"] = self._saved["system"]
        return nodes

    def _warn_of_the_rest(self) -> None:
        for key, neutral in _NEUTRAL.items():
            if self._saved.get(key) not in (None, neutral):
                console.warn(f"{self._path}: {key} = {brief(self._saved[key])} is not used, so results may differ.")
        if self._saved.get("new_special_tokens") and not self._path.with_name("tokenizer_config.json").is_file():
            console.warn(
                f"{self._path}: the adapter was trained with new_special_tokens, but has no tokenizer that holds "
                "them. Merge it with ms-swift's own `swift export --merge_lora true`, and name that model."
            )
