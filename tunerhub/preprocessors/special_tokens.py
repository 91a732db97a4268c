"""A preprocessing plugin that adds tokens to the tokenizer, and rows for them to the model."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field
from tokenizers import AddedToken

from tunerhub import console
from tunerhub.component import Mark, MaybePath
from tunerhub.errors import UserError, some
from tunerhub.models import embeddings
from tunerhub.preprocessors.base import PreprocessorPlugin
from tunerhub.preprocessors.control import USER_TOKENS, garbled_tokens
from tunerhub.textfile import read_json, read_text

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Role = Literal["pad_token", "eos_token", "bos_token", "unk_token"]
Token = Annotated[str, Field(min_length=1)]

_USUAL = {"pad_token": "[PAD]", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
_FILES = MaybePath((".txt", ".json"))
_NODE = "preprocessor.plugins.special_tokens"


class SpecialTokens(PreprocessorPlugin):
    """Add special tokens and ordinary vocabulary. Under LoRA, only their embedding rows train and are saved."""

    cacheable = True

    class Options(PreprocessorPlugin.Options):
        add: Annotated[list[Token], Mark.VERBATIM, _FILES] = Field(default_factory=list)
        """Special tokens to add. An entry that ends in .txt (a token a line) or .json (a list) is a file."""
        words: Annotated[list[Token], Mark.VERBATIM, _FILES] = Field(default_factory=list)
        """Ordinary vocabulary to add, in the same form. Unlike special tokens, words survive decoding."""
        pad_token: Annotated[Token | None, Mark.VERBATIM] = None
        """The padding token, which is added if it is new."""
        eos_token: Annotated[Token | None, Mark.VERBATIM] = None
        """The end token, likewise."""
        bos_token: Annotated[Token | None, Mark.VERBATIM] = None
        """The start token, likewise."""
        unk_token: Annotated[Token | None, Mark.VERBATIM] = None
        """The token for unknown text, likewise."""
        missing: list[Role] = Field(default=["eos_token"])
        """Which of those four are added, as [PAD], </s>, <s> and <unk>, if the tokenizer has none."""
        train: Annotated[list[Token], Mark.VERBATIM] = Field(default_factory=list)
        """Tokens that the model already has, whose rows train too."""
        init: Annotated[Literal["mean", "subwords"], Mark.IN_BUNDLE] = "mean"
        """A new row starts at the mean of all real rows, or of those of the pieces that its text had."""

    options: Options

    def edit_tokenizer(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        special = expand(self.options.add)
        words = expand(self.options.words)
        roles = self._roles(tokenizer)
        self.named_tokens = [*special, *words, *self.options.train]
        user_tokens = {*special, *self.options.train, *tokenizer.init_kwargs.get(USER_TOKENS, ())}
        if user_tokens:
            tokenizer.init_kwargs[USER_TOKENS] = sorted(user_tokens)
        known = tokenizer.get_vocab()
        self._old_size = len(tokenizer)
        new = [token for token in dict.fromkeys([*special, *words, *roles.values()]) if token not in known]
        pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in new}
        tokenizer.add_special_tokens({"extra_special_tokens": special}, replace_extra_special_tokens=False)
        tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words if word in pieces])
        tokenizer.add_special_tokens(roles)
        self._pieces = {tokenizer.convert_tokens_to_ids(token): ids for token, ids in pieces.items()}
        if new:
            console.note(f"added to the tokenizer: {some(map(repr, new), 8)}.")
        garbled = [text for text in garbled_tokens(tokenizer).values() if text in pieces]
        if garbled:
            console.warn(
                f"this byte-level tokenizer can't decode {some(map(repr, garbled), 8)} as one token. tunerhub writes "
                "them rightly, but stock transformers garbles their letters. Leave them out if you will use that."
            )
        lacking = set(self.options.train).difference(known, new)
        if lacking:
            raise UserError(f"{_NODE}.train names {min(lacking)!r}, which is not a token. Put new tokens in `add`.")

    def edit_model(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", used: Collection[int]
    ) -> list[int]:
        rows = embeddings.size(model)
        # A tokenizer from elsewhere may already be longer than the model.
        new = sorted({*self._pieces, *range(rows, len(tokenizer))})
        real = min(self._old_size, rows)
        if self._old_size > rows:
            console.say(f"the tokenizer has {self._old_size - rows} more tokens than the model has rows; adding rows.")
        pieces = self._pieces if self.options.init == "subwords" else {}
        embeddings.lift_ban(model, len(tokenizer))
        embeddings.grow(model, len(tokenizer))
        embeddings.start_rows(model, {index: pieces.get(index, []) for index in new}, real)
        # T5's decoder starts from the padding token, which it never has to predict.
        start = getattr(model.config, "decoder_start_token_id", None)
        idle = {start} - {tokenizer.eos_token_id}
        untrained = embeddings.never_trained(model, sorted(set(used) - idle - set(new)), real)
        if untrained:
            names = some(tokenizer.convert_ids_to_tokens(untrained), 8)
            console.note(f"the data has tokens that the model never learnt, so their rows train too: {names}.")
        return sorted({*new, *untrained, *tokenizer.convert_tokens_to_ids(self.options.train)})

    def _roles(self, tokenizer: "PreTrainedTokenizerBase") -> dict[str, str]:
        roles = {}
        for role, usual in _USUAL.items():
            named = getattr(self.options, role)
            if named:
                roles[role] = named
            elif role in self.options.missing and not getattr(tokenizer, role):
                roles[role] = usual
        return roles


def expand(entries: list[str]) -> list[str]:
    """The tokens of an option, with those in the files that it names."""
    tokens: list[str] = []
    for entry in entries:
        tokens += _read(Path(entry).expanduser()) if entry.lower().endswith(_FILES.suffixes) else [entry]
    return list(dict.fromkeys(tokens))


def _read(path: Path) -> list[str]:
    if path.suffix.lower() == ".txt":
        return [line.strip() for line in read_text(path).split("\n") if line.strip()]
    tokens = read_json(path)
    if not (isinstance(tokens, list) and all(isinstance(token, str) and token for token in tokens)):
        raise UserError(f"{path} must hold a list of tokens.")
    return tokens
