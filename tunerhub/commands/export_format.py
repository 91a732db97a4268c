"""What an export is asked for, and what a format of model files does for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import Layer
from tunerhub.export.card import Commands


@dataclass(frozen=True)
class Request:
    model: str
    to: Path
    merge: bool = False
    dtype: str = "auto"
    push: str | None = None
    public: bool = False
    overwrite: bool = False
    tolerance: float | None = None
    format: str = "safetensors"
    quantize: str | None = None
    replaces_folder: bool = False
    """An earlier export in the folder may go, though not one in the repository."""


@dataclass(frozen=True)
class Exported:
    what: str
    check: str
    gap: float
    use: Commands | None = None
    """For the card, where transformers is not what opens the files."""
    remarks: Sequence[str] = ()
    """Where they won't behave as the trained model does."""


class Format:
    """Making one refuses what it can't write, before any weights load."""

    is_whole: bool
    """Otherwise it writes an adapter."""

    @classmethod
    def check_flags(cls, request: Request) -> None:
        """Refuse what no model could be exported with."""

    @classmethod
    def check_model(cls, config: Any) -> None:
        """Refuse a model by its config, so that a run need not train it first."""

    def __init__(self, request: Request, saved: SavedModel, given: Sequence[Layer]) -> None:
        self.request, self.saved, self.given = request, saved, given

    def write(self, folder: Path) -> Exported:
        """Write the model's files, and check them against the trained model."""
        raise NotImplementedError
