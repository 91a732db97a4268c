"""Checkpoints on the disk: one format for every engine, each appearing whole or not at all."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter
from torch import Tensor

from tunerhub import console, disk, owned
from tunerhub.distributed import agreement, ranks, sharing
from tunerhub.engines.base import Engine
from tunerhub.engines.pieces import Piece
from tunerhub.errors import UserError, cause
from tunerhub.runs import shards
from tunerhub.runs.shard_writing import ShardWriter
from tunerhub.runs.signature import Signature
from tunerhub.runs.state import State
from tunerhub.textfile import read_json_object

Value = TypeVar("Value")

FORMAT = 1
MANIFEST = "state.json"


@dataclass(frozen=True)
class Manifest:
    format: int
    state: State
    signature: Annotated[Signature, Field(alias="pins")]
    hooks: dict[str, dict[str, Any]]
    optimizer: dict[str, Any]
    """The optimizer's values that are not tensors."""
    checksums: dict[str, int]
    """Each shard's CRC-32."""


_AS_JSON = TypeAdapter(Manifest)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    def weights(self) -> shards.Shards:
        return shards.Shards(self.path, "weights")

    def optimizer_state(self) -> shards.Shards:
        return shards.Shards(self.path, "optimizer", self.manifest.optimizer)

    def trainer_state(self) -> shards.Shards:
        return shards.Shards(self.path, "trainer")


class Damaged(Exception):
    pass


class Checkpoints:
    """A run's checkpoints/ folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._not_ours: set[int] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name.group(1)) for name in names if name)

    def are_ours(self) -> bool:
        """Other tools name their checkpoints as we do, so only a manifest tells."""
        for step in self.steps():
            with suppress(UserError):
                if {"format", "state", "pins"} <= read_json_object(self.path(step) / MANIFEST).keys():
                    return True
        return False

    def write(
        self,
        state: State,
        signature: Signature,
        hooks: dict[str, dict[str, Any]],
        engine: Engine,
        trainer_state: Mapping[str, Tensor],
        describe: Callable[[Path], None],
    ) -> None:
        """All ranks write the engine's shards. The other arguments count as rank 0 gives them."""
        path = self.path(state.step)
        folder = disk.partial_name(path)
        checksums: dict[str, int] = {}

        def begin() -> None:
            replacing.enter_context(owned.replacing(path, checksums=checksums))

        def finish() -> None:
            with replacing:
                writer.check_arrived()
                checksums.update(sorted(writer.checksums.items()))
                manifest = Manifest(FORMAT, state, signature, hooks, optimizer.plain, checksums)
                text = json.dumps(_AS_JSON.dump_python(manifest, by_alias=True), indent=1)
                (folder / MANIFEST).write_text(text, "utf-8")
                describe(folder)
                if (folder / "config.json").exists():
                    index = {"metadata": {}, "weight_map": weights.files}
                    (folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8")

        with ExitStack() as replacing:
            ranks.on_main(begin)
            writer = ShardWriter(folder, path)
            weights = writer.write("weights", engine.weight_pieces().items())
            optimizer = writer.write("optimizer", engine.optimizer_state())
            writer.write("trainer", ((name, Piece.whole(tensor)) for name, tensor in trainer_state.items()))
            ranks.on_main(finish)

    def read(self, step: int, verify: bool = True) -> Checkpoint:
        """With `verify` all ranks call this together, and each checks its share of the shards."""
        path = self.path(step)
        if not verify:
            return Checkpoint(path, _manifest(path))
        found = ranks.on_main(lambda: _or_damage(lambda: _with_sizes(path)))
        if isinstance(found, Damaged):
            raise found
        manifest, sizes = found
        own = {name: manifest.checksums[name] for name, rank in sharing.deal(sizes).items() if rank == ranks.rank()}
        for damage in filter(None, sharing.on_each(lambda: _or_damage(lambda: _verify(path, own)))):
            raise damage
        return Checkpoint(path, manifest)

    def newest(self, verify: bool = True) -> Checkpoint | None:
        """The newest whole checkpoint. Without `verify` this is one rank's quick, silent look at the manifests."""
        for step in reversed(ranks.on_main(self.steps) if verify else self.steps()):
            try:
                return self.read(step, verify)
            except Damaged as reason:
                if verify:
                    console.warn(f"{self.path(step)} is damaged ({reason}); passing over it.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Later checkpoints are damaged ones. They are kept, under names that no run reads."""
        for later in self.steps():
            if later <= step:
                continue
            name = f"damaged-{self.path(later).name}"
            names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
            disk.move(self.path(later), owned.free_name(self.folder / name for name in names))

    def prune(self, keep: int | None, spared: Collection[int]) -> None:
        """Delete all but the latest `keep`, and those that are spared. With None, all stay."""
        older = self.steps()[:-keep] if keep else []
        for step in older:
            if step in spared or step in self._not_ours:
                continue
            try:
                if not owned.remove(self.path(step)):
                    self._not_ours.add(step)
                    console.note(f"{self.path(step)} may have been changed since it was written, so it is not deleted.")
            except disk.InUse:
                console.note(f"{self.path(step)} is in use, so it is not deleted yet.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:  # It is a ValueError.
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise Damaged(cause(error)) from error
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error


def _manifest(path: Path) -> Manifest:
    with _reading(path):
        stored = json.loads((path / MANIFEST).read_bytes())
        if stored["format"] > FORMAT:
            raise UserError(f"{path} has format {stored['format']}, from a newer tunerhub. Upgrade to resume it.")
        return _AS_JSON.validate_python(stored)


def _with_sizes(path: Path) -> tuple[Manifest, dict[str, int]]:
    manifest = _manifest(path)
    with _reading(path):
        return manifest, {name: (path / name).stat().st_size for name in manifest.checksums}


def _verify(path: Path, checksums: Mapping[str, int]) -> None:
    """Rank 0 has seen these files. If another doesn't, that is its disk's fault and not the checkpoint's."""
    for name, checksum in checksums.items():
        if not agreement.appears(path / name):
            raise UserError(f"{path / name} can't be seen from this node. Put the run on a disk that all nodes share.")
        with _reading(path):
            if owned.checksum(path / name) != checksum:
                raise Damaged(f"{name} has changed since it was written")


def _or_damage(work: Callable[[], Value]) -> Value | Damaged:
    """As a value, for the other ranks to hear of."""
    try:
        return work()
    except Damaged as damage:
        return damage
