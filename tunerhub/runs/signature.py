"""What tells one run from another, and whether a run may resume from a checkpoint with today's settings."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerhub.component import Mark
from tunerhub.config.layers import ADAPTER, DEFAULT
from tunerhub.config.tree import Entry, Section, subject
from tunerhub.errors import UserError, brief
from tunerhub.hub import identity
from tunerhub.models.source import ModelSource

_PLACES = (
    *("model.name", "model.base", "tuner.init_from", "trainer.teacher", "train.work_dir"),
    *("dataset.train", "dataset.val", "dataset.image_folder", "dataset.cache_dir"),
)


@dataclass(frozen=True)
class Signature:
    settings: dict[str, Any]
    """The nodes that may not change."""
    contents: dict[str, str | None]
    """Fingerprints of the weights and examples, under the nodes that name them. Their locations may change."""
    total_steps: int
    revision: tuple[str | None, str | None] = (None, None)
    """The `model.revision` that was asked for, and the commit that it came to."""
    version: str | None = None
    """Of the tunerhub that made the examples. The first release did not record it."""
    learns_end_tokens: bool = False
    """Whether the rows of unfamiliar end tokens are among what trains. A run that began without them stays so."""
    pads_vocabulary: bool = False
    """Whether a vocabulary that grew is rounded up. A run that began without that has other shapes, and stays so."""

    def digest(self) -> str:
        """Equal for two starts of the same run. The date matters only through the examples."""
        settings = {node: value for node, value in self.settings.items() if node != "preprocessor.date"}
        described = json.dumps([settings, self.contents, self.total_steps], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def described(self) -> dict[str, str | None]:
        return {f"the fingerprint of {node}": value for node, value in self.contents.items()}


def weights(source: ModelSource, init_from: str | None) -> dict[str, str | None]:
    """Fingerprints of what a run starts from."""
    adapter = source.adapter.identity() if source.adapter else None
    if init_from:
        return {
            "model.name": source.base.identity(),
            "tuner.init_from": adapter or identity(Path(init_from).expanduser()),
        }
    return {"model.name": source.base.identity() + (adapter or ""), "tuner.init_from": init_from}


def shared_by_ranks(root: Section) -> dict[str, Any]:
    """The settings that all ranks must share. Where files lie may differ, and their contents are compared instead."""
    return {entry.node: entry.compared() for entry in root.entries() if not (entry.node in _PLACES or entry.secret)}


def fixed_on_resume(root: Section) -> list[Entry]:
    """The settings that may not change on resume."""
    return [
        entry
        for entry in root.entries()
        if not (
            entry.has(Mark.ON_RESUME) or entry.secret or entry.node.startswith(("train.hooks.", "trainer.sampler."))
        )
    ]


def check_settings(saved: Signature, root: Section, checkpoint: object) -> None:
    now = {entry.node: entry for entry in fixed_on_resume(root)}
    for node, entry in now.items():
        newer = node not in saved.settings and _keeps_old_behaviour(entry) and not node.endswith(".type")
        if not newer and saved.settings.get(node) != entry.compared():
            was = brief(saved.settings.get(node))
            raise _refusal(f"{subject(node, entry.shown(), entry.layer)} was {was} in {checkpoint}")
    for node in saved.settings:
        if node.endswith(".type") and node not in now:
            raise _refusal(f"{node.removesuffix('.type')} is removed, but was there in {checkpoint}")


def _keeps_old_behaviour(entry: Entry) -> bool:
    """For an option that is newer than a checkpoint. A resume writes the default into the run's config."""
    is_default = entry.layer is DEFAULT or entry.value == entry.info.get_default(call_default_factory=True)
    return is_default or entry.layer.source == ADAPTER


def check_weights(saved: Signature, now: Signature, checkpoint: object) -> None:
    for node in ("model.name", "tuner.init_from", "trainer.teacher"):
        if saved.contents.get(node) != now.contents.get(node):
            raise _refusal(f"{node} now gives other weights than in {checkpoint}")


def other_examples(saved: Signature, now: Signature) -> str | None:
    """The node whose examples differ, if any."""
    sides = ("dataset.train", "dataset.val")
    return next((node for node in sides if saved.contents.get(node) != now.contents[node]), None)


def check_length(saved: Signature, now: Signature, root: Section, checkpoint: object) -> None:
    if now.total_steps < saved.total_steps:
        node = "train.max_steps" if root.get("train.max_steps") else "train.max_epochs"
        raise UserError(
            f"{node} = {root.get(node)} makes {now.total_steps} steps, but {checkpoint} belongs to a run of "
            f"{saved.total_steps}. On resume a run may be made longer, but not shorter."
        )


def _refusal(difference: str) -> UserError:
    return UserError(
        f"{difference}, and that can't change on resume. Change it back, "
        "or start a new run from these weights with --model and a new --work-dir."
    )
