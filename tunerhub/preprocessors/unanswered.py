"""Rows as prompts alone, for a trainer that samples their answers. Any preprocessor writes them, as for `predict`."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

from tunerhub.data.examples import IGNORE, Example, Extras
from tunerhub.data.rows import Row, parse_cell
from tunerhub.errors import RowError, some
from tunerhub.preprocessors import cells
from tunerhub.preprocessors.base import Encoded, RowPrompt
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.prompts import prompt_of_edited

Reads = Literal["answers", "prompts", "either"]
"""What a trainer takes of a row: its answers, its prompt alone, or the prompt where it has no answer."""


class Asked(NamedTuple):
    """What an example of a prompt alone remembers of its row."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    opening: str
    answer: str | None
    row: dict[str, Any]

    @classmethod
    def of(cls, example: Example) -> "Asked":
        return cls.in_extras(example.extras)

    @classmethod
    def in_extras(cls, extras: Extras) -> "Asked":
        row = {name: None if cells.is_null(value) else value for name, value in parse_cell(extras["row"]).items()}
        return cls(extras["messages"], extras["tools"], extras["opening"], extras["answer"], row)


class PromptEncoder(DataEncoder):
    """An example is a row's prompt, with no targets. One that is too long is dropped, since a part asks nothing."""

    def encode_row(self, row: Row) -> list[Example]:
        return self._as_examples(prompt_of_edited(self, row.data), row)

    def is_usable(self, example: Example) -> bool:
        return True

    def _as_examples(self, prompt: RowPrompt, row: Row) -> list[Example]:
        extras = {
            "messages": prompt.messages,
            "tools": prompt.tools,
            "opening": prompt.opening,
            "answer": prompt.answer,
            "row": cells.as_json(row.data),  # As text, in which numbers keep their spelling.
        }
        shape = "texts to continue" if prompt.is_document else "prompts"
        if prompt.unused:
            shape += f" (not in the prompt: {some(prompt.unused, 8)})"
        encoded = Encoded([Example(prompt.ids, [IGNORE] * len(prompt.ids), extras=extras)], set(prompt.findings))
        encoded.findings.add(("shape", shape))
        if prompt.messages:
            first = prompt.messages[0]
            encoded.system_prompt = first["content"] if first["role"] == "system" else ""
        return self.preprocessor.record(encoded)


class EitherEncoder(PromptEncoder):
    """A conversation that lacks its last answer is a prompt. All other rows are encoded as for sft."""

    def encode_row(self, row: Row) -> list[Example]:
        with suppress(RowError):  # Encoding says what is wrong.
            prompt = prompt_of_edited(self, row.data)
            # A column that nothing reads may be the answer, misspelt.
            if prompt.messages and prompt.answer is None and not prompt.unused:
                return self._as_examples(prompt, row)
        self.preprocessor.findings = set()
        return DataEncoder.encode_row(self, row)

    def is_usable(self, example: Example) -> bool:
        return bool(example.targets) or example.extras.keys() == set(Asked._fields)


ENCODERS: dict[Reads, type[DataEncoder]] = {"answers": DataEncoder, "prompts": PromptEncoder, "either": EitherEncoder}
