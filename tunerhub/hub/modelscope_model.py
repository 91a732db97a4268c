"""A model on ModelScope's hub. transformers can't fetch from there, so the files that it will read are chosen here."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tunerhub.errors import UserError, some
from tunerhub.hub.location import DESCRIBING_FILES, Location
from tunerhub.hub.modelscope_repo import Repository, digest, open_repository
from tunerhub.hub.names import MODELSCOPE
from tunerhub.textfile import read_json_object

_TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "chat_template.*"),
)
# Each in the order in which its library looks. Only the first that a repository has is fetched.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class ModelScopeLocation(Location):
    repository: Repository = field(kw_only=True, compare=False, repr=False)

    @property
    def hub(self) -> str:
        return MODELSCOPE

    def for_peft(self) -> tuple[str | None, str | None]:
        """The cached folder. Given the id, peft would ask Hugging Face, where someone else may own that name."""
        return str(self.folder), None

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        on_top = [name for name in self.repository.files if "/" not in name]
        self.repository.fetch(_matching(on_top, _TOKENIZER_FILES))
        self.download("additional_chat_templates/*.jinja")
        if weights:
            self.repository.fetch(self._weight_files())
        return {"pretrained_model_name_or_path": str(self.folder), "revision": None}

    def download(self, *patterns: str) -> Path:
        return self.repository.fetch(_matching(self.repository.files, patterns))

    def identity(self) -> str:
        """From the hub's digests, so that it holds even where `commit` had to stay a branch's name."""
        deciding = _matching(self.repository.files, ("*.safetensors", "*.bin", "*.pt", "*.pth", "config.json"))
        return digest({name: self.repository.files[name] for name in deciding})

    def _weight_files(self) -> list[str]:
        files = self.repository.files
        named = read_json_object(self.folder / "config.json").get("transformers_weights")
        if not (first := next((name for name in (str(named), *_WEIGHTS) if name in files), None)):
            raise UserError(f"{self.name} has no weights that transformers reads, such as {_WEIGHTS[0]}.")
        if not first.endswith(".index.json"):
            return [first]
        index = read_json_object(self.repository.fetch([first]) / first)
        shards = sorted(set(map(str, dict(index.get("weight_map") or {}).values())))
        if absent := [shard for shard in shards if shard not in files]:
            raise UserError(f"{self.name} lacks {some(absent)}, which its {first} names.")
        return shards


def find(repo: str, revision: str | None, subject: str) -> Location:
    repository = open_repository(repo, "model", revision, subject)
    adapter = [name for name in _ADAPTER_WEIGHTS if name in repository.files][:1]
    folder = repository.fetch([*_matching(repository.files, DESCRIBING_FILES), *adapter])
    return ModelScopeLocation(f"{MODELSCOPE}://{repo}", folder, repository.revision, repository=repository)


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
