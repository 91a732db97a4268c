"""The first step to a job: a look at the user's layers, to learn which model, data and run folder they name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerhub.compat.modelscope.translation import translate
from tunerhub.config import values
from tunerhub.config.layers import DEFAULT, Layer, Trust, from_python
from tunerhub.config.merge import Problem, merge
from tunerhub.config.tree import Section
from tunerhub.distributed import launchers
from tunerhub.errors import UserError
from tunerhub.runs.folder import RunFolder

HUB_VARIABLE = "TUNERHUB_HUB"


@dataclass(frozen=True)
class Asked:
    """What the user's layers say by themselves. A mistake in them may yet be none, once the model's lie beneath."""

    layers: Sequence[Layer]
    root: Section
    problems: Sequence[Problem]
    ranks: int
    """How many the job is for. Some batch sizes count for each."""

    def get(self, node: str) -> Any:
        return self.root.get(node)

    def sets(self, node: str) -> bool:
        entry = self.root.find(node)
        return entry is not None and entry.layer is not DEFAULT

    def typed(self, node: str) -> Any:
        """What the user gave for a node, whether or not today's type has that option. None if it is only inherited."""
        entry = self.root.find(node)
        if entry is not None:
            return None if entry.layer.is_inherited else entry.value
        unplaced = [problem for problem in self.problems if problem.node == node and not problem.layer.is_inherited]
        return unplaced[-1].value if unplaced and not values.is_null(unplaced[-1].value) else None

    @property
    def folder(self) -> RunFolder | None:
        work_dir = self.get("train.work_dir")
        return RunFolder(Path(work_dir).expanduser()) if work_dir else None

    def check(self, node: str | None = None) -> None:
        """Raise the first mistake, or the first in this node."""
        for problem in self.problems:
            if node in (None, problem.node):
                raise UserError(problem.message)


def peek(layers: Sequence[Layer], ranks: int | None = None) -> Asked:
    ranks = ranks or launchers.planned_size()
    translated = translate([*environment_layers(), *layers], ranks)
    merged = merge(translated.layers, translated.refused, forgiving=True)
    return Asked(layers, merged.root, merged.problems, ranks)


def environment_layers() -> list[Layer]:
    """They lie just beneath the user's own."""
    hub = os.environ.get(HUB_VARIABLE)
    return [from_python(HUB_VARIABLE, {"hub": hub}, Trust.LITERAL)] if hub else []
