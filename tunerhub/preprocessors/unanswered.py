"""Rows as prompts alone, for a trainer that samples their answers. Any preprocessor writes them, as for `predict`."""

from typing import Any, NamedTuple

from tunerhub.data.examples import IGNORE, Example, Extras
from tunerhub.data.rows import Row, parse_cell
from tunerhub.errors import RowError, some
from tunerhub.preprocessors import auto, cells, keys, unused
from tunerhub.preprocessors.base import Encoded, RowPrompt
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.prompts import prompt_of_edited


class Asked(NamedTuple):
    """What an example of a prompt alone remembers of its row."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    opening: str
    answers: list[str]
    """Each text that could be the row's own answer."""
    row: dict[str, Any]

    @property
    def answer(self) -> str | None:
        """None if there are several: a guess could reward a wrong one."""
        return self.answers[0] if len(self.answers) == 1 else None

    @property
    def longest_answer(self) -> str | None:
        """The one that `preview` shows, and tries the rewards on."""
        return max(self.answers, key=len, default=None)

    @classmethod
    def of(cls, example: Example) -> "Asked":
        return cls.in_extras(example.extras)

    @classmethod
    def in_extras(cls, extras: Extras) -> "Asked":
        row = {name: None if cells.is_null(value) else value for name, value in parse_cell(extras["row"]).items()}
        return cls(extras["messages"], extras["tools"], extras["opening"], extras["answers"], row)


class PromptEncoder(DataEncoder):
    """An example is a row's prompt, with no targets. One that is too long is dropped, since a part asks nothing."""

    def encode_row(self, row: Row) -> list[Example]:
        return self._as_examples(prompt_of_edited(self, row.data), row)

    def is_usable(self, example: Example) -> bool:
        return True

    @property
    def _warns(self) -> bool:
        return self.preprocessor.options.unused_columns == "warn"

    def _as_examples(self, prompt: RowPrompt, row: Row) -> list[Example]:
        if prompt.messages and prompt.messages[-1]["role"] == "assistant":
            raise RowError("the prompt ends with a message of the assistant, but a sample is always a whole answer")
        if prompt.images:
            raise RowError("the row has images, which a trainer that samples its answers can't take. Use sft or dpo")
        if self._warns:
            unused.refuse_meaningful(cells.by_key(row.data))
        extras = {
            "messages": prompt.messages,
            "tools": prompt.tools,
            "opening": prompt.opening,
            "answers": prompt.answers,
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
        try:
            prompt = prompt_of_edited(self, row.data)
        except RowError:  # Encoding says what is wrong.
            prompt = None
        if prompt is None or prompt.is_answered:
            self.preprocessor.findings = set()
            return DataEncoder.encode_row(self, row)
        if self.preprocessor.kind_of(row.data) == auto.TEXT:
            raise RowError(
                "preprocessor.src_txt names a text with no answer. Is that a document to learn from, or a prompt to "
                "answer? Set preprocessor.type to text or to chat"
            )
        if prompt.unused and self._warns:
            self.preprocessor.report("warning", keys.not_used(prompt.unused))
        elif prompt.unused:
            raise RowError(
                f"the row has no answer, so it is a prompt, which has no use for the column {prompt.unused[0]!r}. If "
                f"that is the answer, name it in preprocessor.tgt_txt. Else add {some(prompt.unused, 8)} to "
                "preprocessor.ignore"
            )
        return self._as_examples(prompt, row)

    def is_usable(self, example: Example) -> bool:
        return bool(example.targets) or example.extras.keys() == set(Asked._fields)
