"""The config that `load_config` returns: a dict with attribute access, whose edits become one more layer."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunerhub.config.layers import DELETED, Layer, Trust, from_python
from tunerhub.errors import suggest


class Node(dict[str, Any]):
    def __init__(self, tree: Mapping[str, Any]) -> None:
        super().__init__({key: Node(value) if isinstance(value, dict) else value for key, value in tree.items()})
        vars(self).update(_loaded=copy.deepcopy(dict(tree)), _assigned=set())

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the config has no node {key!r} here. {suggest(key, self)}")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __setitem__(self, key: str, value: Any) -> None:
        # Assigning the value that `auto` came to is an edit too: it must outlast a change of tuner.
        vars(self).setdefault("_assigned", set()).add(key)
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), dict(self), vars(self))

    def _edits(self) -> Iterator[tuple[str, Any]]:
        loaded = vars(self)["_loaded"]
        assigned = vars(self)["_assigned"]
        for key, value in self.items():
            if isinstance(value, Node) and key not in assigned:
                inner = dict(value._edits())
                if inner:
                    yield key, inner
            elif key in assigned or key not in loaded or value != loaded[key]:
                yield key, _replacing(loaded.get(key), value)
        yield from ((key, DELETED) for key in loaded if key not in self and loaded[key] is not None)


class Config(Node):
    """A merged config. Edit it as `cfg.tuner.rank = 8` or `cfg["tuner"]["rank"] = 8`; it is checked when used."""

    def __init__(self, tree: Mapping[str, Any], layers: Sequence[Layer]) -> None:
        super().__init__(tree)
        vars(self)["_layers"] = list(layers)


def layers_of(config: Config) -> list[Layer]:
    """The user's layers that made a config, and then the edits made to it since."""
    return [*vars(config)["_layers"], from_python("an edit in Python", dict(config._edits()), Trust.LITERAL)]


def _replacing(old: Any, new: Any) -> Any:
    """Layers merge, but an assignment replaces: the run must use what the object shows."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    gone = {key: DELETED for key in old if key not in new and old[key] is not None}
    return gone | {key: _replacing(old.get(key), value) for key, value in new.items()}


def _rebuild(cls: type[Node], items: dict[str, Any], state: dict[str, Any]) -> Node:
    node = cls.__new__(cls)
    node.update(items)
    vars(node).update(state, _assigned=set(state["_assigned"]))
    return node
