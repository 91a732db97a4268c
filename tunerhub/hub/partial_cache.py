"""A model in Hugging Face's cache when the hub is out of reach. Other tools fetch fewer of its files than tunerhub."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import huggingface_hub

from tunerhub import console
from tunerhub.errors import UserError, some
from tunerhub.textfile import read_json_object

PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
# What a model still works without, and what it then loses.
_LOSSES = {
    "configuration.json": "any settings that it bundles are not used",
    **dict.fromkeys(PROCESSOR_FILES, "results get no copy of it"),
}


def check(name: str, folder: Path, patterns: Sequence[str], subject: str) -> None:
    """Refuse a snapshot that lacks a needed file, by the hub's cached listing, and warn of what else it lacks."""
    listed = [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)]
    wanted = [file for file in listed if any(fnmatchcase(file, pattern) for pattern in patterns)]
    lacking = [file for file in wanted if not ((folder / file).is_file() or _has_substitute(folder, file))]
    if needed := [file for file in lacking if file not in _LOSSES]:
        raise UserError(
            f"{subject}: the hub is out of reach, and the cache lacks {some(needed, 8)}. "
            f"With a connection, run `{_fetching(name, folder, lacking)}`."
        )
    for file in lacking:
        _warn(name, folder, file)


def _has_substitute(folder: Path, file: str) -> bool:
    if file.startswith("adapter_model."):
        return (folder / "adapter_model.safetensors").is_file() or (folder / "adapter_model.bin").is_file()
    if file != "chat_template.json":  # The processor's, which is read only if the tokenizer has none.
        return False
    settings = folder / "tokenizer_config.json"
    in_settings = settings.is_file() and bool(read_json_object(settings).get("chat_template"))
    return in_settings or (folder / "chat_template.jinja").is_file()


@cache  # A command looks its model up several times.
def _warn(name: str, folder: Path, file: str) -> None:
    console.warn(
        f"{name} has a {file}, but it is not in the cache and the hub is out of reach, so {_LOSSES[file]}. "
        f"With a connection, `{_fetching(name, folder, [file])}` fetches it."
    )


def _fetching(name: str, folder: Path, files: list[str]) -> str:
    return console.command_line("hf", "download", name, *files, "--revision", folder.name)
