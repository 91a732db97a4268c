"""Checkpoints on the disk: one format for every engine, each appearing whole or not at all."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter
from torch import Tensor

from tunerhub import console, disk, owned
from tunerhub.engines.base import Engine
from tunerhub.errors import UserError, cause
from tunerhub.runs import shards
from tunerhub.runs.signature import Signature
from tunerhub.runs.state import State
from tunerhub.textfile import read_json_object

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
        checksums: dict[str, int] = {}
        with owned.replacing(self.path(state.step), checksums=checksums) as folder:
            weight_map, _ = shards.write(folder, "weights", engine.weights())
            _, plain = shards.write(folder, "optimizer", engine.optimizer_state())
            shards.write(folder, "trainer", trainer_state.items())
            checksums.update({path.name: owned.checksum(path) for path in sorted(folder.iterdir())})
            manifest = Manifest(FORMAT, state, signature, hooks, plain, checksums)
            (folder / MANIFEST).write_text(json.dumps(_AS_JSON.dump_python(manifest, by_alias=True), indent=1), "utf-8")
            describe(folder)
            if (folder / "config.json").exists():
                index = {"metadata": {}, "weight_map": weight_map}
                (folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8")

    def read(self, step: int, verify: bool = True) -> Checkpoint:
        path = self.path(step)
        try:
            stored = json.loads((path / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{path} has format {stored['format']}, from a newer tunerhub. Upgrade to resume it.")
            manifest = _AS_JSON.validate_python(stored)
            for name, checksum in manifest.checksums.items():
                if verify and owned.checksum(path / name) != checksum:
                    raise Damaged(f"{name} has changed since it was written")
        except UserError:  # It is a ValueError.
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise Damaged(cause(error)) from error
        except OSError as error:
            raise UserError(f"{path} can't be read: {error.strerror}.") from error
        return Checkpoint(path, manifest)

    def newest(self, verify: bool = True) -> Checkpoint | None:
        """The newest whole checkpoint. Without `verify` this is a quick look that reads no shard and says nothing."""
        for step in reversed(self.steps()):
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
