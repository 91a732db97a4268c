"""What all checks share: finding the component, the rules that hold for every kind, and the wording of a failure."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tunerhub import registry
from tunerhub.errors import cause, some

Nodes = Mapping[str, Any]


class ContractError(AssertionError):
    """A component breaks a promise of its kind."""


class Contract:
    def __init__(self, kind: str, name: str, options: Nodes | None = None) -> None:
        self.kind = kind
        self.name = name
        self.options = dict(options or {})
        self.component: Any = registry.resolve(kind, name)
        self.require(self.component.__doc__, "its class has no docstring, which `tunerhub explain` shows.")
        fields = self.component.Options.model_fields
        bare = [key for key, field in fields.items() if not field.description]
        self.require(not bare, f"these options have no docstring under them: {some(bare)}.")
        base: Any = next(parent for parent in reversed(self.component.__mro__) if "kind" in vars(parent))
        self.require(
            issubclass(self.component.Options, base.Options), f"its Options must subclass {base.__name__}.Options."
        )

    def node(self) -> dict[str, Any]:
        return {"type": self.name, **self.options}

    def build(self, **defaults: Any) -> Any:
        return self.component(self.component.Options(**defaults | self.options))

    def require(self, kept: object, otherwise: str) -> None:
        if not kept:
            raise self.broken(otherwise)

    def broken(self, how: str) -> ContractError:
        return ContractError(f"{self.name!r} breaks the contract of {self.kind}: {how}")

    @contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        try:
            yield
        except ContractError:
            raise
        except Exception as error:
            raise self.broken(f"{what} failed ({cause(error)}).") from error
