"""Merging layers along the schema, so that a node's `type` decides which options it has."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic.fields import FieldInfo

from tunerhub import registry
from tunerhub.component import BaseOptions, Component, Mark
from tunerhub.config import dotted, interpolate, values
from tunerhub.config.layers import DEFAULT, DELETED, Layer, Trust
from tunerhub.config.schema import PreprocessorOptions, Settings, Slot, Slots
from tunerhub.config.tree import HIDDEN, Entry, Section, subject
from tunerhub.config.yaml_text import Blank
from tunerhub.errors import UserError, some, suggest

_TYPE_FIELD = FieldInfo(annotation=str)
# The second of each pair wins when it is set, but a download's must not beat the user's first.
_RIVALS = [
    ("train.max_epochs", "train.max_steps"),
    ("train.warmup_ratio", "train.warmup_steps"),
    ("train.warmup_ratio", "train.warmup_curve"),
]
_OTHER_NAMES = {
    "train.optimizer.lr": ["lr", "learning_rate"],
    "preprocessor.sequence_length": ["max_length", "max_prompt_length"],
    "tuner.rank": ["r"],
    "trainer.group_size": ["num_generations"],
    "trainer.max_new_tokens": ["max_completion_length"],
    "trainer.rewards": ["reward_funcs", "reward_weights"],
    "trainer.loss": ["loss_type", "importance_sampling_level"],
    "trainer.scale": ["scale_rewards"],
    "trainer.updates_per_batch": ["num_iterations"],
    "trainer.sampler": ["use_vllm"],
    "trainer.teacher": ["teacher_model_name_or_path"],
    "trainer.on_policy": ["lmbda"],
}
_NOT_USERS = (Trust.DEFAULTS, Trust.BUNDLE)


class Given(NamedTuple):
    value: Any
    layer: Layer

    @property
    def is_bundled(self) -> bool:
        return self.layer.trust is Trust.BUNDLE


class Problem(NamedTuple):
    """A value that can't be used."""

    node: str
    value: Any
    layer: Layer
    message: str

    @classmethod
    def of(cls, node: str, value: Any, layer: Layer, reason: str) -> Self:
        return cls(node, value, layer, f"{subject(node, value, layer)} {reason}")


@dataclass
class Merged:
    root: Section
    notes: list[str]
    problems: list[Problem]
    """What a forgiving merge skipped."""


def merge(layers: Sequence[Layer], refused: Sequence[Problem] = (), forgiving: bool = False) -> Merged:
    """Merge layers of tunerhub's own nodes, weakest first. `refused` is what translating them has left out."""
    merger = _Merger(layers, forgiving)
    for problem in refused:
        merger.fail(problem.node, Given(problem.value, problem.layer), problem.message)
    given = [Given({key: value}, layer) for layer in layers for key, value in layer.items]
    root = merger.section("", Settings, merger.children("", given))
    for entry in [entry for entry in root.entries() if entry.pending]:
        try:
            entry.value = interpolate.resolve(entry, root)
        except values.BadValue as problem:
            merger.reject(entry.node, Given(entry.value, entry.layer), str(problem), entry.secret)
            entry.value = None
        entry.pending = False
    for asked, rival in _RIVALS:
        users, bundled = root.find(asked), root.find(rival)
        if users and bundled and bundled.layer.trust is Trust.BUNDLE and users.layer.trust not in _NOT_USERS:
            bundled.value = None
            bundled.layer = users.layer
    unused = [f"{source}: not used: {some(dict.fromkeys(nodes), 12)}." for source, nodes in merger.unused.items()]
    return Merged(root, unused + merger.notes, merger.problems)


class _Merger:
    def __init__(self, layers: Sequence[Layer], forgiving: bool) -> None:
        self.strength = {layer: index for index, layer in enumerate([DEFAULT, *layers])}
        self.forgiving = forgiving
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.unused: dict[str, list[str]] = defaultdict(list)

    def reject(self, node: str, given: Given, problem: str, secret: bool = False) -> None:
        value, problem = (HIDDEN, "is not valid.") if secret else (given.value, problem)
        self.fail(node, given, f"{subject(node, value, given.layer)} {problem}")

    def fail(self, node: str, given: Given, message: str) -> None:
        if given.is_bundled:
            node = given.layer.spelling or node
            self.unused[given.layer.source].append(node if node.isprintable() else ascii(node))
        elif self.forgiving:
            self.problems.append(Problem(node, given.value, given.layer, message))
        else:
            raise UserError(message)

    def children(self, node: str, given: list[Given], removable: bool = False) -> dict[str, list[Given]]:
        """What each layer gave to each key under a node, weakest first."""
        by_key: dict[str, list[Given]] = defaultdict(list)
        for value, layer in given:
            mapping = {} if values.is_null(value) else values.as_mapping(value)
            if mapping is None:
                form = f"{node}.NAME.type=TYPE, or `NAME: {{type: TYPE}}` in a file" if removable else f"{node}.NAME"
                self.reject(node, Given(value, layer), f"is not valid: expected nodes under it, as in {form}.")
            for key, item in dotted.split(mapping or {}):
                if item is DELETED and not removable:
                    by_key[key] = []
                else:
                    by_key[key].append(Given(None if item is DELETED else item, layer))
        return by_key

    def section(self, node: str, options: type[BaseOptions], given: dict[str, list[Given]]) -> Section:
        for key in [key for key in given if key not in options.model_fields]:
            for setting in given[key]:
                self.unknown(node, key, setting, options)
        section = Section(node, options)
        for key, info in options.model_fields.items():
            section.children[key] = self.field(dotted.join(node, key), info, given.get(key, []))
        return section

    def unknown(self, node: str, key: str, given: Given, options: type[BaseOptions]) -> None:
        full, value = dotted.rejoined(dotted.join(node, key), given.value)
        hint = "Put a space after the colon." if ":" in key else suggest(key, options.model_fields)
        home = _homes().get(key)
        if home and home != full and key == full.rpartition(".")[2]:
            hint = f"Did you mean {home!r}?"
        self.reject(full, Given(value, given.layer), f"is not an option. {hint}")

    def field(self, node: str, info: FieldInfo, given: list[Given]) -> Entry | Section | None:
        for mark in info.metadata:
            if isinstance(mark, Slot):
                return self.slot(node, mark, given)
            if isinstance(mark, Slots):
                return self.slots(node, mark, given)
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseOptions):
            return self.section(node, info.annotation, self.children(node, given))
        return self.value(node, info, given)

    def value(self, node: str, info: FieldInfo, given: list[Given]) -> Entry:
        entry = Entry(node, values.default(info), DEFAULT, info)
        written = None
        for value, layer in given:
            combined = dotted.overlay(written, value)
            pending = layer.trust is Trust.USER and not entry.has(Mark.VERBATIM) and interpolate.refers(combined)
            try:
                if layer.trust is Trust.BUNDLE and not entry.has(Mark.IN_BUNDLE):
                    raise values.BadValue("is not safe to take from a download.")
                if pending:
                    interpolate.check(combined)
                entry = Entry(node, combined if pending else values.read(combined, info), layer, info, pending)
                written = combined
            except values.BadValue as problem:
                self.reject(node, Given(value, layer), str(problem), values.is_secret(node.rpartition(".")[2], info))
        if info.is_required() and entry.layer is DEFAULT:
            self.fail(node, Given(None, DEFAULT), f"{node} must be set. {info.description or ''}".strip())
        return entry

    def slot(self, node: str, slot: Slot, given: list[Given], named_by: Layer = DEFAULT) -> Section | None:
        given = [Given({"type": value}, layer) if _is_name(value) else Given(value, layer) for value, layer in given]
        options = self.children(node, self.usable(node, slot, given))
        types = [Given(slot.default, named_by), *options.pop("type", [])]
        try:
            component = _component(node, slot, types[-1])
        except UserError as error:
            self.fail(node, types[-1], str(error))
            return None
        self.drop_stale(node, slot, types, options, component)
        section = self.section(node, component.Options, options)
        named = Entry(f"{node}.type", str(types[-1].value), types[-1].layer, _TYPE_FIELD)
        section.children = {"type": named, **section.children}
        section.component = component
        bundled = [setting for setting in given if setting.is_bundled]
        if bundled and not _builds(section):  # Options that are each valid may not be so together.
            self.fail(node, bundled[0], "")
            return self.slot(node, slot, [setting for setting in given if not setting.is_bundled], named_by)
        return section

    def usable(self, node: str, slot: Slot, given: list[Given]) -> list[Given]:
        """A download may name only built-in types. With any other, its options mean nothing here either."""
        kept = []
        for setting in given:
            name = setting.value.get("type", slot.default) if isinstance(setting.value, Mapping) else slot.default
            if setting.is_bundled and name != slot.default and not _is_built_in(node, slot, Given(name, setting.layer)):
                self.fail(f"{node} (type {str(name)[:40]!r})", setting, "")
            else:
                kept.append(setting)
        return kept

    def drop_stale(
        self, node: str, slot: Slot, types: list[Given], options: dict[str, list[Given]], new: type[Component]
    ) -> None:
        """Forget the options that weaker layers gave to an earlier type, if the final type lacks them."""
        final = types[-1]
        replaced = [old for old in types if old.value != final.value]
        dropped = []
        for key in [key for key in options if key not in new.Options.model_fields]:
            weaker = [setting for setting in options[key] if self.strength[setting.layer] < self.strength[final.layer]]
            if weaker and any(_has_option(node, slot, old, key) for old in replaced):
                dropped += [f"{key} (from {layer.label})" for value, layer in weaker if value is not DELETED]
                options[key] = [setting for setting in options[key] if setting not in weaker]
        if dropped:
            self.notes.append(
                f"{subject(f'{node}.type', final.value, final.layer)} has no use for {', '.join(dropped)}; dropped."
            )

    def slots(self, node: str, slots: Slots, given: list[Given]) -> Section:
        section = Section(node, None)
        by_key = self.children(node, given, removable=True)
        for key in dict.fromkeys([*slots.defaults, *by_key]):
            child = dotted.join(node, key)
            present = is_default = key in slots.defaults
            live: list[Given] = []
            for setting in by_key.get(key, []):
                value = _switched(setting.value)
                only_tunes = is_default and isinstance(value, Mapping) and value.get("type", key) == key
                if setting.is_bundled and not only_tunes:
                    self.fail(child, setting, "")
                elif value is not None:
                    live.append(Given(value, setting.layer))
                    present = True
                elif present:
                    live.clear()
                    present = False
                elif not is_default:  # A default may be removed twice, as by a run's saved config and by its command.
                    self.removes_nothing(child, key, setting, [*slots.defaults, *registry.names(slots.kind)])
            if present:
                named_by = DEFAULT if is_default else live[0].layer
                section.children[key] = self.slot(child, Slot(slots.kind, key), live, named_by)
            elif is_default:
                section.children[key] = None
        return section

    def removes_nothing(self, node: str, key: str, given: Given, known: list[str]) -> None:
        if key in known:
            self.notes.append(f"{subject(node, None, given.layer)} removes nothing. To add it, write {key}: {{}}.")
        else:
            self.reject(node, Given(None, given.layer), f"removes nothing. {suggest(key, known)}")


def _component(node: str, slot: Slot, named: Given) -> type[Component]:
    name = slot.auto if named.value == "auto" and slot.auto else str(named.value)
    where = subject(f"{node}.type", named.value, named.layer)
    if named.layer.is_inherited and registry.is_path(name):
        raise UserError(f"{where} names code, and opening a model never imports any. To use it, name it with --cfg.")
    component = registry.resolve(slot.kind, name, where)
    if slot.kind == "preprocessors" and issubclass(component.Options, PreprocessorOptions) != (node == "preprocessor"):
        home = "under preprocessor.plugins" if node == "preprocessor" else "at preprocessor.type"
        raise UserError(f"{where} belongs {home}.")
    return component


def _is_built_in(node: str, slot: Slot, named: Given) -> bool:
    try:
        return str(named.value) in registry.BUILT_IN[slot.kind] and bool(_component(node, slot, named))
    except UserError:
        return False


def _builds(section: Section) -> bool:
    try:
        return any(entry.pending for entry in section.entries()) or bool(section.build())
    except UserError:
        return False


def _has_option(node: str, slot: Slot, old: Given, key: str) -> bool:
    try:
        return key in _component(node, slot, old).Options.model_fields
    except UserError:
        return True  # The old type may come from a plugin that isn't installed here.


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and not values.is_null(value) and values.as_mapping(value) is None


def _switched(value: Any) -> Any:
    """Under a node of several components, `true` adds one as it is, and `false` removes it as null does."""
    word = str(value).lower() if isinstance(value, bool | str) else ""
    if isinstance(value, Blank) or word == "true":
        return {}
    return None if values.is_null(value) or word == "false" else value


def _homes() -> dict[str, str]:
    """Where options live that people look for elsewhere, or by another tool's name."""
    homes = {
        key: f"{node}.{key}"
        for node, info in Settings.model_fields.items()
        for key in getattr(info.annotation, "model_fields", ())
        if key not in ("type", "train")
    }
    return homes | {name: node for node, names in _OTHER_NAMES.items() for name in names}
