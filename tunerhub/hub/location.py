"""Where a model's files are, for a local folder and for Hugging Face's hub."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tunerhub import console
from tunerhub.errors import UserError, some
from tunerhub.hub.failures import explained
from tunerhub.hub.names import HUGGING_FACE
from tunerhub.textfile import read_json_object, reading

PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
# Enough to tell what a repository is and how to configure it. An adapter is small, so it comes whole.
DESCRIBING_FILES = [
    *("config.json", "configuration.json", "generation_config.json", "tokenizer_config.json"),
    *("adapter_config.json", "tunerhub.json", "chat_template.json", "args.json"),
    *PROCESSOR_FILES,
]
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# What a model still works without, and what it then loses.
_OPTIONAL_FILES = {
    "configuration.json": "any settings that it bundles are not used",
    "args.json": "any system prompt that ms-swift trained it with is not used",
    **dict.fromkeys(PROCESSOR_FILES, "results get no copy of it"),
}


@dataclass(frozen=True)
class Location:
    """Where a model is."""

    name: str
    """An absolute path or a hub id, for messages. To load the model, use `pretrained`."""
    folder: Path
    """A folder with at least the small files that describe the model."""
    commit: str | None = None
    """The hub commit; None for a local folder."""

    @property
    def hub(self) -> str | None:
        """None for a local folder."""
        return HUGGING_FACE if self.commit else None

    def for_peft(self) -> tuple[str | None, str | None]:
        """The name and revision by which stock peft finds this model as an adapter's base."""
        return self.name or None, self.commit

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """The arguments that make `from_pretrained` read the config and tokenizer, or also the weights."""
        return {"pretrained_model_name_or_path": self.name, "revision": self.commit}

    def download(self, *patterns: str) -> Path:
        """A local folder that holds the model's files that match any of these globs, among others."""
        if self.commit is None:
            return self.folder
        return _snapshot(self.name, self.commit, list(patterns), repr(self.name))

    def identity(self) -> str:
        """Tells two sets of weights apart wherever they are stored, without reading all of them."""
        return self.commit or self._digest

    @cached_property
    def _digest(self) -> str:
        return identity(self.folder)


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def weight_files(folder: Path) -> list[Path]:
    files = [*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]
    return sorted(file for file in files if not file.name.startswith("optimizer"))


def identity(path: Path) -> str:
    """A digest of samples from all over a file of weights, or those in a folder."""
    digest = hashlib.sha256()
    for weights in [path] if path.is_file() else weight_files(path):
        with reading(weights), weights.open("rb") as file:
            size = weights.stat().st_size
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(16384))
    return digest.hexdigest()[:16]


def on_hugging_face(name: str, revision: str | None, subject: str) -> Location:
    # transformers takes a template that it fails to fetch for one that doesn't exist.
    folder = _snapshot(name, revision, [*DESCRIBING_FILES, "chat_template.jinja", "adapter_model.*"], subject)
    return Location(name, folder, commit=folder.name)


def _snapshot(name: str, revision: str | None, patterns: list[str], subject: str) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except hub_errors.IncompleteSnapshotError as error:
        _check_partial_cache(name, Path(error.snapshot_path), patterns, subject)
        return Path(error.snapshot_path)
    except hub_errors.GatedRepoError as error:
        raise UserError(f"{subject} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except hub_errors.RevisionNotFoundError as error:
        raise UserError(f"{subject} has no revision {revision!r}.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise UserError(
            f"{subject} is neither a folder nor a model on the hub. If it is private, run `hf auth login`."
        ) from error
    except Exception as error:
        raise UserError(f"{subject} is not a folder, and the hub did not supply it ({explained(error)}).") from error


def _check_partial_cache(name: str, folder: Path, patterns: list[str], subject: str) -> None:
    """Offline, compare the cache with the hub's cached listing. Other tools fetch fewer files than tunerhub."""
    listed = [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name)]
    absent = [file for file in matching(listed, patterns) if not (folder / file).is_file()]
    lacking = [file for file in absent if not _has_substitute(folder, file)]
    needed = [file for file in lacking if file not in _OPTIONAL_FILES]
    if needed:
        raise UserError(
            f"{subject}: the hub is out of reach, and the cache lacks {some(needed, 8)}. "
            f"With a connection, run `{_download_command(name, folder, lacking)}`."
        )
    for file in lacking:
        _warn_not_cached(name, folder, file)


def _has_substitute(folder: Path, file: str) -> bool:
    if file.startswith("adapter_model."):
        return any((folder / weights).is_file() for weights in ADAPTER_WEIGHTS)
    if file != "chat_template.json":  # The processor's, which is read only if the tokenizer has none.
        return False
    settings = folder / "tokenizer_config.json"
    in_settings = settings.is_file() and bool(read_json_object(settings).get("chat_template"))
    return in_settings or (folder / "chat_template.jinja").is_file()


@cache  # A command looks its model up several times.
def _warn_not_cached(name: str, folder: Path, file: str) -> None:
    console.warn(
        f"{name} has a {file}, but it is not in the cache and the hub is out of reach, so {_OPTIONAL_FILES[file]}. "
        f"With a connection, `{_download_command(name, folder, [file])}` fetches it."
    )


def _download_command(name: str, folder: Path, files: list[str]) -> str:
    return console.command_line("hf", "download", name, *files, "--revision", folder.name)
