"""A model on ModelScope's hub. transformers can't fetch from there, so the files that it will read are chosen here."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunerhub.errors import UserError, some
from tunerhub.hub.location import ADAPTER_WEIGHTS, DESCRIBING_FILES, Location, matching
from tunerhub.hub.modelscope_repo import Repository, digest, open_repository
from tunerhub.hub.names import MODELSCOPE
from tunerhub.textfile import read_json_object

_TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "chat_template.*"),
)
# In the order in which transformers looks. Only the first that a repository has is fetched, as of an adapter's.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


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
        top_level = [name for name in self.repository.files if "/" not in name]
        self.repository.fetch(matching(top_level, _TOKENIZER_FILES))
        self.download("additional_chat_templates/*.jinja")
        if weights:
            self.repository.fetch(self._weight_files())
        return {"pretrained_model_name_or_path": str(self.folder), "revision": None}

    def download(self, *patterns: str) -> Path:
        return self.repository.fetch(matching(self.repository.files, patterns))

    def identity(self) -> str:
        """From the hub's digests, so that it holds even where `commit` had to stay a branch's name."""
        deciding = matching(self.repository.files, ("*.safetensors", "*.bin", "*.pt", "*.pth", "config.json"))
        return digest({name: self.repository.files[name] for name in deciding})

    def _weight_files(self) -> list[str]:
        files = self.repository.files
        named = read_json_object(self.folder / "config.json").get("transformers_weights")
        first = next((name for name in (str(named), *_WEIGHTS) if name in files), None)
        if not first:
            raise UserError(f"{self.name} has no weights that transformers reads, such as {_WEIGHTS[0]}.")
        if not first.endswith(".index.json"):
            return [first]
        index = read_json_object(self.repository.fetch([first]) / first)
        shards = sorted(set(map(str, dict(index.get("weight_map") or {}).values())))
        absent = [shard for shard in shards if shard not in files]
        if absent:
            raise UserError(f"{self.name} lacks {some(absent)}, which its {first} names.")
        return shards


def find(repo: str, revision: str | None, subject: str) -> Location:
    repository = open_repository(repo, "model", revision, subject)
    adapter = [name for name in ADAPTER_WEIGHTS if name in repository.files][:1]
    folder = repository.fetch([*matching(repository.files, DESCRIBING_FILES), *adapter])
    return ModelScopeLocation(f"{MODELSCOPE}://{repo}", folder, repository.revision, repository=repository)
