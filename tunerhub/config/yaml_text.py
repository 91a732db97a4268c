"""YAML in which a bare scalar stays text until its field's type is known.

YAML's own rules would turn the prompt `no` into false and the revision `0123` into 83.
"""

import re
from typing import Any, ClassVar

import yaml

from tunerhub.errors import UserError

MAX_VALUES = 100_000
NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$", re.ASCII)
_TAG = "tag:yaml.org,2002:"
_KEYWORDS = ("yes", "no", "on", "off", "true", "false", "null", "none")


class Typed(str):
    """Text as the user typed it, without quotes. What it means depends on the field."""


class Blank(Typed):
    """Nothing after a key. It means null, except that `early_stop:` alone adds a hook rather than removing it."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_null(self, node: yaml.ScalarNode) -> Blank | None:
        return None if node.value else Blank()

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return Typed(node.value) if node.style is None else node.value


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = NUMBER.match(text) or text.lower() in _KEYWORDS or text.startswith(("[", "{"))
        return self.represent_scalar(f"{_TAG}str", text, style='"' if ambiguous or not text.isprintable() else None)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(f"{_TAG}str", _Loader.construct_text)
_Loader.add_constructor(f"{_TAG}null", _Loader.construct_null)
_Dumper.add_representer(str, _Dumper.represent_text)


def load(text: str, source: str) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root, source)
        document = loader.construct_document(root)
        return None if isinstance(document, Blank) else document
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{source}{line}: not valid YAML ({error.problem}).{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML ({str(error).splitlines()[0]}).") from error
    except RecursionError as error:
        raise UserError(f"{source} is nested too deeply.") from error


def load_dumped(text: str, source: str) -> Any:
    """Read what `dump` wrote by YAML's own rules. That is safe, since it quotes any text that they would misread."""
    load(text, source)
    return yaml.safe_load(text)


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))


def _check(root: yaml.Node, source: str) -> None:
    """Refuse a key given twice, and aliases that expand without end."""
    pending = [root]
    count = 0
    while pending:
        node = pending.pop()
        count += 1
        if count > MAX_VALUES:
            raise UserError(f"{source} expands to more than {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise UserError(f"{source}, line {key.start_mark.line + 1}: {key.value!r} is given twice.")
                    seen.add(key.value)
                pending.append(value)
