"""The two base classes of the kind `preprocessors`: one encodes rows, and the other plugs in around it."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tunerhub.component import Component
from tunerhub.config.schema import PreprocessorOptions
from tunerhub.data.examples import Example
from tunerhub.data.tally import Level, Tally
from tunerhub.errors import UserError, some

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class Limit(NamedTuple):
    option: str
    most: int
    found: int


class Preprocessor(Component):
    """Turns a row into examples. Cutting, dropping and counting them is done for it."""

    kind = "preprocessors"
    cacheable: ClassVar[bool] = False
    """True promises that the examples depend only on the rows, the tokenizer, `cache_key` and the class's own file."""

    class Options(PreprocessorOptions):
        pass

    options: Options
    tokenizer: "PreTrainedTokenizerBase"
    length: int
    """The most tokens that an example may have."""
    reserved = 0
    """How many of those the plugins may add."""
    model_config: Any
    """The model's transformers config. What the examples take from it belongs in `cache_key`."""
    decoder_start: Sequence[int] = ()
    """For an encoder-decoder, what the decoder reads before its first prediction."""

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        """Called once, after the plugins have given the tokenizer the ids in `added`."""
        self.tokenizer, self.length = tokenizer, length
        self.findings: set[tuple[Level, str]] = set()
        self.stop_ids: set[int] = set()
        """The tokens that the examples teach the model to stop with. The saved model stops on them."""
        decoder = tokenizer.added_tokens_decoder
        special = [token.content for index, token in decoder.items() if token.special and index not in added]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, row: dict[str, Any]) -> list[Example]:
        """The row's examples. Raise `RowError` with the cause if the row is wrong."""
        raise NotImplementedError

    @property
    def converses(self) -> bool:
        """Whether `prompt_ids` writes earlier turns too."""
        return False

    def prompt_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        """The tokens that ask for the next answer, written as in training."""
        raise UserError(f"the preprocessor {type(self).__name__} can't write a prompt. Set preprocessor.type=chat.")

    def answer_text(self, ids: list[int]) -> str:
        """What the model generated."""
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def limit_passed(self, example: Example) -> Limit | None:
        """The limit on length that an example breaks, if any."""
        fits = len(example) <= self.length or example.joinable
        return None if fits else Limit("sequence_length", self.length, len(example))

    def report(self, level: Level, message: str) -> None:
        """Count the row being encoded under a `shape`, `note` or `warning`, which the audit shows."""
        self.findings.add((level, message))

    def report_shape(self, name: str, columns: Collection[str], used: Collection[str]) -> None:
        unused = [column for column in columns if column not in used]
        self.report("shape", name + (f" (not used: {some(unused, 5)})" if unused else ""))

    def audit_text(self, text: str) -> None:
        """Warn of a special token in a row's own text, unless the user added that token."""
        if found := self._special.search(text):
            self.report("warning", f"the text holds {found.group()}, which is encoded as the special token")

    def finish(self, tally: Tally) -> None:
        """Called once all rows are encoded, or read from the cache."""

    def columns(self) -> frozenset[str]:
        """The lower-case column names that it can use. A table's header is found by them."""
        return frozenset()

    def cache_key(self) -> object:
        return self.options.model_dump(exclude={"plugins", "date"}), self._special.pattern


class PreprocessorPlugin(Component):
    """Edits the tokenizer, the rows or the model around the preprocessor's work."""

    kind = "preprocessors"
    cacheable: ClassVar[bool] = False
    """True promises that its edits depend only on the rows, the tokenizer, the options and the class's own file."""
    adds_tokens: ClassVar[int] = 0
    """The most tokens that `edit_example` adds. A document's windows leave room for them."""

    def edit_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Called before any row is encoded."""

    def edit_rows(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Change, remove or add rows. Called once for the training data and once for the validation data."""
        return rows

    def edit_example(self, example: Example, preprocessor: Preprocessor) -> Example:
        """Gets each example, or side of a pair, before it is cut. It may raise `RowError`, or `preprocessor.report`."""
        return example

    def edit_model(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", used: Collection[int]
    ) -> list[int]:
        """Called before the tuner, with the added tokens that occur in the data.

        Returns the ids whose embedding rows must train and be saved.
        """
        return []

    def cache_key(self) -> object:
        return self.options.model_dump()
