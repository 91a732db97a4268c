"""The two base classes of the kind `preprocessors`: one encodes rows, and the other plugs in around it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tunerhub.component import Component
from tunerhub.config.schema import PreprocessorOptions
from tunerhub.data.examples import Example, last_answer
from tunerhub.data.image_reader import ImageReader
from tunerhub.data.images import Image, before
from tunerhub.data.stats import DataStats, Level
from tunerhub.errors import RowError, UserError, cause
from tunerhub.preprocessors.control import ControlTokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tunerhub.models.processor import Processor

Tools = Sequence[dict[str, Any]]


@dataclass
class Encoded:
    """What an encoder makes of one row."""

    examples: list[Example]
    findings: set[tuple[Level, str]] = field(default_factory=set)
    """What the audit should say of the row, as in `Preprocessor.report`."""
    stop_ids: set[int] = field(default_factory=set)
    """The tokens that the examples teach the model to stop with."""
    system_prompt: str | None = None
    """A conversation's own, which is empty if it has none."""


@dataclass(frozen=True)
class RowPrompt:
    """What a row asks, without any answer that it holds."""

    ids: Sequence[int]
    """The tokens that training puts before the row's last answer. An encoder-decoder's go to its encoder."""
    messages: Sequence[dict[str, Any]] = ()
    tools: Tools = ()
    unused: Sequence[str] = ()
    """The row's columns that are left out although they aren't plainly metadata. The user is told of them."""
    is_document: bool = False
    """The row has no answer apart from its text, so the model continues all of it."""
    opening: str = ""
    """White space that ends the prompt's text, but that a tokenizer joins to the next word. The model writes it."""
    answers: Sequence[str] = ()
    """Each text that could be the row's own last answer."""
    is_answered: bool = True
    """False if it is certain that the row has no answer of any kind."""
    findings: Collection[tuple[Level, str]] = ()
    """What the audit should say of the row, if the prompt is trained on."""
    images: Sequence[Image] = ()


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
    named_tokens: Collection[str] = ()
    """The special tokens that the user named to the plugins."""
    model_config: Any
    """The model's transformers config. What the examples take from it belongs in `cache_key`."""
    decoder_start: Sequence[int] = ()
    """For an encoder-decoder, what the decoder reads before its first prediction."""
    base_stop_ids: Sequence[int] = ()
    """For an adapter, the only tokens that stock peft stops on. After an answer's other end, the first is trained."""
    layout: dict[str, Any] | None = None
    """For a classifier, the columns that all rows of its training had. They are saved with it."""
    processor: "Processor | None" = None
    """For a model that sees images."""
    has_images = False
    """Whether the rows of training had any. Set by `finish`."""

    def prepare(self, tokenizer: "PreTrainedTokenizerBase", length: int, added: Collection[int] = ()) -> None:
        """Called once, after the plugins have given the tokenizer the ids in `added`."""
        self.tokenizer = tokenizer
        self.length = length
        self.findings: set[tuple[Level, str]] = set()
        self.stop_ids: set[int] = set()
        """The tokens that the examples teach the model to stop with. The saved model stops on them."""
        self.system_prompts: set[str] = set()
        self.layouts: set[str] = set()
        self.added_ids = added

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """Found on first use, since a subclass's `prepare` may yet choose the chat template."""
        return ControlTokens(self.tokenizer, self.added_ids, self.named_tokens)

    @cached_property
    def image_reader(self) -> ImageReader:
        return ImageReader()

    def encode(self, row: dict[str, Any]) -> list[Example]:
        """The row's examples. Raise `RowError` with the cause if the row is wrong."""
        raise NotImplementedError

    @property
    def converses(self) -> bool:
        """Whether `prompt_ids` writes earlier turns too."""
        return False

    def prompt_ids(self, messages: list[dict[str, Any]], tools: Tools = ()) -> list[int]:
        """The tokens that ask for the next answer, with these tools on offer, written as in training."""
        raise UserError(f"the preprocessor {type(self).__name__} can't write a prompt. Set preprocessor.type=chat.")

    def prompt_with_images(self, messages: list[dict[str, Any]], tools: Tools = ()) -> RowPrompt:
        """As `prompt_ids`, for messages that have images."""
        raise RowError(f"the preprocessor {type(self).__name__} can't write a prompt with images")

    def prompt_of(self, row: dict[str, Any]) -> RowPrompt:
        """The prompt of a row that may lack its answer. By default it is cut from the row's last example."""
        advice = f"To read rows without their answers, {type(self).__name__} needs a prompt_of method of its own"
        try:
            examples = self.encode(row)
        except (RowError, LookupError, TypeError, AttributeError) as error:
            raise RowError(f"{error if isinstance(error, RowError) else cause(error)}. {advice}") from error
        if not examples or not examples[-1].targets:
            raise RowError(f"the row has no answer to find its prompt by. {advice}")
        sequence = examples[-1].sequences[0]
        if len(sequence.encoder_ids):
            return RowPrompt(sequence.encoder_ids.tolist())
        start, end = last_answer(sequence.labels)
        if start <= 1:
            raise RowError(f"every token of the row has loss, so its prompt can't be told from its answer. {advice}")
        if self.tokenizer.decode(sequence.input_ids[end:].tolist(), skip_special_tokens=True).strip():
            raise RowError(f"the row goes on after its last answer. {advice}")
        return RowPrompt(sequence.input_ids[:start].tolist(), images=before(sequence.images, start))

    def answer_ends(self) -> set[int]:
        """The tokens that its format ends an answer with. Samples stop there, although no row may show them."""
        return set()

    def answer_text(self, ids: list[int]) -> str:
        """What the model generated."""
        return self.control_tokens.decode(ids)

    def limit_passed(self, example: Example) -> Limit | None:
        """The limit on length that an example breaks, if any."""
        fits = len(example) <= self.length or example.joinable
        return None if fits else Limit("sequence_length", self.length, len(example))

    def report(self, level: Level, message: str) -> None:
        """Count the row being encoded under a `shape`, `note` or `warning`, which the audit shows.

        A row that is `incomplete`, such as one with an empty answer, also counts towards `dataset.max_dropped`.
        """
        self.findings.add((level, message))

    def record(self, encoded: Encoded) -> list[Example]:
        """Report an encoder's findings, have the saved model stop on its stop ids, and give its examples."""
        self.findings |= encoded.findings
        self.stop_ids |= encoded.stop_ids
        if encoded.system_prompt is not None and len(self.system_prompts) < 2:
            self.system_prompts.add(encoded.system_prompt)
        return encoded.examples

    def kind_of(self, row: dict[str, Any]) -> str | None:
        """How it would read a row, if it has several ways. All rows of a file must agree."""
        return None

    def finish(self, stats: DataStats) -> None:
        """Called once all rows are encoded, or read from the cache. For a stream, again after each new finding."""

    def adopt_end_token(self, index: int) -> None:
        """Make the token that ends all trained answers the tokenizer's own. Called after `finish`."""
        self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(index)

    def columns(self) -> frozenset[str]:
        """The lower-case column names that it can use. A table's header is found by them."""
        return frozenset()

    def cache_key(self) -> object:
        options = self.options.model_dump(exclude={"plugins", "date"})
        return options, self.control_tokens.cache_key(), self.base_stop_ids, self.layout


class PreprocessorPlugin(Component):
    """Edits the tokenizer, the rows or the model around the preprocessor's work."""

    kind = "preprocessors"
    folder = Path()
    """In `edit_rows`, that of the file of the row that it took last. The row's relative paths start there."""
    cacheable: ClassVar[bool] = False
    """True promises that its edits depend only on the rows, the tokenizer, the options and the class's own file."""
    adds_tokens: ClassVar[int] = 0
    """The most tokens that `edit_example` adds. A document's windows leave room for them."""
    only_removes_rows: ClassVar[bool] = False
    """True promises that `edit_rows` changes no row. It is then not asked about rows to predict."""
    needs_all_rows: ClassVar[bool] = False
    """True if what `edit_rows` does with a row depends on the others. It is then refused with `dataset.streaming`."""
    named_tokens: Collection[str] = ()
    """Special tokens that a row's text may hold although the tokenizer had them already. Set in `edit_tokenizer`."""

    def edit_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        """Called before any row is encoded."""

    def edit_rows(self, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Change, remove or add rows. Called once for each side of the data, or for each buffer of a stream."""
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
