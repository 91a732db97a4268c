"""The labels of the encoded data as a whole: how often each occurs, and what about them deserves a warning."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tunerhub.data.stats import Finding
from tunerhub.data.store import Examples
from tunerhub.errors import UserError, brief
from tunerhub.models.labels import Problem, as_number, listed

_SHOWN = 12
_LARGEST_MEAN = 10
_SEPARATORS = (",", ";", "|")


class LabelCounts:
    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.labels: list[str | list[str]] = [examples.extras(index)["label"] for index in range(len(examples))]
        self.counts = Counter(name for label in self.labels for name in listed(label))

    def first_with(self, name: str) -> str:
        """The place of the first example that has it."""
        return str(self.examples.place(next(at for at, label in enumerate(self.labels) if name in listed(label))))

    def first_list(self) -> str | None:
        """The place of the first example whose label is a list."""
        lists = (index for index, label in enumerate(self.labels) if isinstance(label, list))
        return next((str(self.examples.place(index)) for index in lists), None)

    def likely_problem(self) -> Problem:
        if self.first_list():
            return "multi_label"
        with_commas = [name for name in self.counts if "," in name]
        if with_commas and all(re.fullmatch(r"\s*-?\d+(,\d+)?\s*", name) for name in self.counts):
            raise UserError(
                f"{self.first_with(with_commas[0])}: is the label {with_commas[0]!r} a number, a list or a name? Set "
                "trainer.problem=regression, preprocessor.label_separator=',' or trainer.problem=single_label."
            )
        numbers = list(map(as_number, self.counts))
        has_fractions = any(number is not None and not number.is_integer() for number in numbers)
        # A few others among many numbers are mistakes, which regression names. As classes they would pass.
        return "regression" if has_fractions and numbers.count(None) < len(numbers) / 2 else "single_label"

    def findings(self, problem: Problem) -> Iterator[Finding]:
        if problem == "regression":
            yield from self._of_numbers()
        else:
            yield Finding("shape", self._summary(problem), 0, "")
            yield from self._alike()
            yield from self._hardly_classes(problem)
        yield from self._contradictions()

    def _of_numbers(self) -> Iterator[Finding]:
        values = np.array([as_number(str(label)) for label in self.labels])
        spread = f"from {values.min():.4g} to {values.max():.4g}, with a mean of {values.mean():.4g}"
        message = f"the labels are numbers to predict, {spread} (trainer.problem=single_label takes them as classes)"
        yield Finding("shape", message, 0, "")
        if np.abs(values).mean() > _LARGEST_MEAN:
            message = "a head starts near 0, and would take very long to reach such numbers. Scale them to about 1."
            yield Finding("warning", message, 0, "")

    def _summary(self, problem: Problem) -> str:
        ranked = [f"{brief(name, 40)} {count:,}" for name, count in self.counts.most_common()]
        shown = ranked if len(ranked) <= _SHOWN else [*ranked[: _SHOWN // 2], "…", *ranked[-_SHOWN // 2 :]]
        each = "any number for each row" if problem == "multi_label" else "one for each row"
        return f"{len(ranked):,} labels, {each}: {', '.join(shown)}"

    def _alike(self) -> Iterator[Finding]:
        groups = defaultdict(list)
        for name, _ in self.counts.most_common():
            groups[_folded(unicodedata.normalize("NFKC", name)).rstrip(".")].append(name)
        for names in (names for names in groups.values() if len(names) > 1):
            how = "differ only in case or spacing" if len(set(map(_folded, names))) == 1 else "look alike"
            message = f"the labels {' and '.join(map(repr, names))} {how}, but train as {len(names)} classes"
            yield Finding("warning", message, sum(self.counts[name] for name in names[1:]), self.first_with(names[1]))

    def _hardly_classes(self, problem: Problem) -> Iterator[Finding]:
        for name in self.counts:
            separator = next((mark for mark in _SEPARATORS if self._is_joined(name, mark)), None)
            if separator:
                message = f"{brief(name, 60)} trains as one label. If it is several, set preprocessor.label_separator"
                yield Finding("warning", f"{message} to {separator!r}", self.counts[name], self.first_with(name))
                break
        if problem == "single_label" and len(self.counts) > 2 and None not in map(as_number, self.counts):
            yield Finding("note", "the labels train as classes. trainer.problem=regression predicts a number.", 0, "")
        if len(self.counts) > max(_SHOWN, len(self.labels) / 2):
            yield Finding("warning", "most labels occur only once. Is that the right column?", 0, "")

    def _is_joined(self, name: str, separator: str) -> bool:
        parts = [part.strip() for part in name.split(separator)]
        return len(parts) > 1 and any(part in self.counts for part in parts)

    def _contradictions(self) -> Iterator[Finding]:
        firsts: dict[int, int] = {}
        found = []
        for index, text in enumerate(self.examples.records["prompt"].tolist()):
            first = firsts.setdefault(text, index)
            if listed(self.labels[first]) != listed(self.labels[index]):
                found.append((first, index))
        if found:
            now, before = (f"{self.examples.place(at)} has {brief(self.labels[at], 40)}" for at in found[0][::-1])
            yield Finding("warning", "one text with two labels", len(found), f"{now}, and {before}")


def _folded(name: str) -> str:
    """The same for labels that differ only in case or spacing."""
    return re.sub(r"[\s_]+", "", name).casefold()
