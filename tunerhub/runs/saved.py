"""What a run's config.yaml and summary.json say, as typed records. Keys that only people read are left out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from tunerhub.data.stats import Level
from tunerhub.errors import UserError
from tunerhub.hub.names import HUGGING_FACE

ROWS_IN_PYTHON = "(rows passed in Python)"
MODEL_IN_PYTHON = "(a model made in Python)"

Node = Annotated[dict[str, Any], BeforeValidator(lambda node: {"type": node} if isinstance(node, str) else node or {})]
"""As plain values, since a component that it names may not be installed, or may be a file that must not run."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, protected_namespaces=())


class SavedModelNode(_Record):
    name: str | None = None
    revision: str | None = None
    base: str | None = None


class SavedConfig(_Record):
    hub: str = HUGGING_FACE
    model: SavedModelNode = SavedModelNode()
    dataset: Node = {}
    preprocessor: Node = {}
    tuner: Node = {}
    trainer: Node = {}
    train: Node = {}

    @property
    def rewards(self) -> dict[str, Any]:
        """The trainer's, by their keys. A run that has any is judged by them, and not by its loss."""
        named = self.trainer.get("rewards")
        items = named.items() if isinstance(named, dict) else ()  # A plugin's option of that name may be anything.
        return {key: reward for key, reward in items if isinstance(reward, dict) and "type" in reward}


class Start(_Record):
    """What the run began with."""

    weights: str = ""
    is_adapter: bool = False
    teacher: str | None = None


class Audit(_Record):
    rows: int | None = None
    examples: int | None = None
    val_examples: int = 0
    val_fingerprint: str | None = None
    findings: list[tuple[Level, str]] = []


class Summary(_Record):
    status: str | None = None
    hooks_done: bool = False
    steps: int = 0
    model_step: int | None = None
    higher_is_better: dict[str, bool] = {}
    run_digest: str | None = None
    start: Start = Start()
    versions: dict[str, str] = {}
    origins: dict[str, str] | None = None
    audit: Audit = Audit()


@dataclass(frozen=True)
class Result:
    """A finished run."""

    work_dir: Path
    model_dir: Path
    status: str
    steps: int
    metrics: dict[str, float | None]
    """The training loss and any evaluation of the step whose weights are in `model_dir`."""
    summary: dict[str, Any]
    """All of summary.json."""


Record = TypeVar("Record", bound=_Record)


def parsed(kind: type[Record], stored: dict[str, Any], path: Path) -> Record:
    try:
        return kind.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}: {key} is not as tunerhub wrote it ({problem['msg']}).") from None
