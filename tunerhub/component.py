"""What every registered class has in common: a kind, and options declared once."""

import enum
from dataclasses import dataclass
from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Mark(enum.Enum):
    """What an option allows, written as `Annotated[int, Mark.IN_BUNDLE]`."""

    IN_BUNDLE = enum.auto()
    """A model's bundled configuration.json may set it."""
    ON_RESUME = enum.auto()
    """It may change when a run resumes."""
    VERBATIM = enum.auto()
    """It holds the user's own text, in which `${` is not a reference to another node."""


@dataclass(frozen=True)
class MaybePath:
    """Marks an option that may name local files, which a saved config names by their absolute paths."""

    suffixes: tuple[str, ...] = ("",)


class BaseOptions(BaseModel):
    """Options, each with a docstring. Validation and `tunerhub explain` both come from them."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )


class Component:
    """A class that the registry can name and the config can build."""

    kind: ClassVar[str]

    class Options(BaseOptions):
        pass

    def __init__(self, options: BaseOptions | None = None) -> None:
        self.options = self.Options() if options is None else options
