"""The tokens that frame turns and documents, which a row's own text must not turn into."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from tunerhub.data.rows import ROLES
from tunerhub.errors import RowError
from tunerhub.preprocessors.call_formats import declared_field

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

USER_TOKENS = "tunerhub_user_tokens"
"""The key in tokenizer_config.json of the special tokens that an earlier run was asked for."""

# What sets reasoning and tool calls apart inside an answer, in the formats that we read.
_ANSWER_MARKERS = {
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    *("<|tool_call_start|>", "<|tool_call_end|>"),
}
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_TAG = re.compile(r"</?(\w+)>")
_AS_IT_IS = (
    "Remove it, or if the rows are already in the chat template, train on them as they are: preprocessor.type=text, "
    "with the prompt's column in preprocessor.src_txt and the answer's in preprocessor.tgt_txt"
)


class ControlTokens:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        added: Collection[int],
        named: Collection[str],
        template: str | None = None,
    ) -> None:
        """`added` are the ids that are new in this run, and `named` the tokens that the user asked for by name."""
        self.tokenizer = tokenizer
        tokens = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        texts = {token.content for token in tokens.values()}
        roles = texts & {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
        tags = {text for text in texts if _is_tag(text, texts)}
        written = _sample_chat(tokenizer, template)
        # Some tokenizers, such as DeepSeek's, don't flag their turn markers as special.
        markers = {text for text in texts - tags if _BRACKETED.fullmatch(text) and text in written}
        special = {token.content for index, token in tokens.items() if token.special and index not in added}
        self.framing = markers | roles
        """What starts or ends a turn or a text."""
        self.forbidden = (self.framing | (special - tags)) - {*named, *tokenizer.init_kwargs.get(USER_TOKENS, ())}
        """Those and the other special tokens, unless the user named them."""
        declared = str(declared_field(tokenizer)).replace("\\", "")
        control = self.framing | self.forbidden
        self.answer_markers = {text for text in control - roles if text in _ANSWER_MARKERS or text in declared}
        """The control tokens that a reply's reader must see."""
        self.spoken = special - control
        """The special tokens that are a part of an answer's text, such as those that the user added."""
        self._unspoken = control - self.answer_markers
        self._framing = any_of(self.framing)
        self._forbidden = any_of(self.forbidden)

    def cache_key(self) -> object:
        return sorted(self.framing), sorted(self.forbidden)

    def refuse_framing(self, text: str) -> None:
        match = self._framing.search(text)
        if match:
            raise RowError(f"the text holds {match.group()}, which would start or end a turn there. {_AS_IT_IS}")

    def refuse(self, text: str) -> None:
        self.refuse_framing(text)
        token = self.first_in(text)
        if token:
            raise RowError(
                f"the text holds {token}, which would become one of the model's special tokens. Remove it, or if "
                "that is meant, name it in preprocessor.plugins.special_tokens.add"
            )

    def first_in(self, text: str) -> str | None:
        match = self._forbidden.search(text)
        return match.group() if match else None

    def opens(self, text: str) -> bool:
        """Whether a text starts with a control token, as one that was written for this tokenizer does."""
        match = self._forbidden.match(text.lstrip()) or self._framing.match(text.lstrip())
        ending = None if self.tokenizer.eos_token == self.tokenizer.bos_token else self.tokenizer.eos_token
        return match is not None and match.group() != ending

    def decode(self, ids: Iterable[int]) -> str:
        """An answer's text. Unlike `skip_special_tokens`, it keeps the special tokens that a row's text may hold."""
        return self.text_of(index for index in ids if index not in self._hidden_ids)

    def text_of(self, ids: Iterable[int]) -> str:
        """The text of all of them."""
        pieces = []
        for is_garbled, group in groupby(ids, lambda index: index in self._garbled):
            run = list(group)
            pieces += [self._garbled[index] for index in run] if is_garbled else [self.tokenizer.decode(run)]
        return "".join(pieces)

    @cached_property
    def _garbled(self) -> dict[int, str]:
        return garbled_tokens(self.tokenizer)

    @cached_property
    def _hidden_ids(self) -> set[int]:
        tokens = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(index for index, token in tokens.items() if token.special)}
        return {index for index in special if index not in tokens or tokens[index].content in self._unspoken}

    def spell(self, text: str) -> list[int]:
        """The ids of a text in which the control tokens are ordinary characters."""
        if self.tokenizer.is_fast:
            ids = self._speller.encode(text, add_special_tokens=False).ids
        else:
            ids = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        control = set(self.tokenizer.convert_tokens_to_ids(sorted(self.forbidden))) - {self.tokenizer.unk_token_id}
        # A slow tokenizer can only spell out all of its added tokens, and any may have one as a piece of its own.
        others = () if self.tokenizer.is_fast else self.tokenizer.get_added_vocab().keys() - self.forbidden
        if control.intersection(ids) or any(token in text for token in others if token.strip()):
            self.refuse(text)
        return ids

    @cached_property
    def _speller(self) -> Tokenizer:
        """A copy of the tokenizer whose special tokens are just the control tokens, and which spells those out."""
        described = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in described["added_tokens"]:
            token["special"] = token["content"] in self.forbidden
        speller = Tokenizer.from_str(json.dumps(described | {"truncation": None, "padding": None}))
        speller.encode_special_tokens = True
        return speller


def _is_tag(text: str, tokens: Collection[str]) -> bool:
    """A pair such as <think> and </think> marks a part of a message, unless it is named for a speaker."""
    match = _TAG.fullmatch(text)
    if match is None or ROLES.get(match[1].lower()) in ("system", "user", "assistant"):
        return False
    return f"<{match[1]}>" in tokens and f"</{match[1]}>" in tokens


def _sample_chat(tokenizer: "PreTrainedTokenizerBase", template: str | None) -> str:
    """What the template, or else the tokenizer's own, writes around the turns of each role that it takes."""
    if not (template or tokenizer.chat_template):
        return ""
    written = []
    for roles in ("user assistant user", "system user assistant", "user assistant tool"):
        messages = [{"role": role, "content": "0"} for role in roles.split()]
        with suppress(Exception):  # A template may raise anything for a role that it doesn't take.
            written.append(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False))
    return "".join(written)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def garbled_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    """The added tokens, by id, whose letters a byte-level decoder takes for the bytes that they otherwise stand for."""
    if not tokenizer.is_fast or tokenizer.convert_tokens_to_string(["Ã¼"]) != "ü":
        return {}
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    return {
        index: text
        for index, text in added.items()
        if not text.isascii() and tokenizer.convert_tokens_to_string([text]) != text
    }
