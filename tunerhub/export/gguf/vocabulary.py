"""A tokenizer as GGUF holds it. llama.cpp knows a few kinds by name, and a tokenizer's rules must be one kind's."""

import json
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from typing import Any

from tunerhub.errors import UserError, brief, some

SPACE = "▁"
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
STOPS_BY_NAME = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"}
"""llama.cpp stops on these, though no key names them."""

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PRE_TOKENIZERS = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([r"\p{N}", _GPT2], False),
    "qwen2": ([_WORDS + r"\p{N}" + _REST], False),
    "llama-bpe": ([_WORDS + r"\p{N}{1,3}" + _REST], True),
    "smaug-bpe": ([_WORDS + r"\p{N}{1,3}" + _REST], False),
    "tekken": ([_TEKKEN], True),
}
"""By llama.cpp's name: the patterns that cut a text in turn, and whether a piece that is a token skips the merges."""


class Kind(IntEnum):
    """GGUF's types of token."""

    NORMAL = 1
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Making one refuses a tokenizer whose rules llama.cpp doesn't have."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], is_chat: bool, spoken: Collection[str]) -> None:
        """`prompt` is one as training wrote it, in a chat template or not. An answer shows the `spoken` tokens."""
        if not tokenizer.is_fast:
            raise _refusal(f"{type(tokenizer).__name__} keeps its rules in Python code")
        self.tokenizer, self._spoken = tokenizer, spoken
        self._rules = json.loads(tokenizer.backend_tokenizer.to_str())
        self._model = self._rules["model"]
        self._check_model()
        self._is_spelt = bool(self._model["byte_fallback"])
        """Whether its tokens are SentencePiece's, of characters. Otherwise they are of bytes."""
        self.tokens = {index: text for text, index in self._model["vocab"].items()}
        for token in self._rules["added_tokens"]:
            # llama.cpp looks for added tokens before it marks the spaces.
            is_marked = self._is_spelt and token["normalized"]
            self.tokens[token["id"]] = token["content"].replace(SPACE, " ") if is_marked else token["content"]
        self._algorithm = self._sentencepiece(is_chat) if self._is_spelt else self._byte_level()
        start = tokenizer.bos_token_id
        # llama.cpp takes a template's own BOS off where it adds one.
        self.adds_bos = start is not None and tokenizer.encode("a")[0] == start and prompt[0] == start

    @property
    def size(self) -> int:
        return max(self.tokens) + 1

    def added(self, size: int) -> list[str]:
        """The added tokens among the first `size`, as a text has them."""
        kinds = dict(self._kinds())
        return [self.tokens[index] for index in range(size) if kinds.get(index) in (Kind.CONTROL, Kind.USER_DEFINED)]

    def metadata(self, size: int, stop_ids: Collection[int]) -> dict[str, Any]:
        """Of the first `size` tokens."""
        kinds = dict(self._kinds())
        keys: dict[str, Any] = self._algorithm | {
            "tokens": [self.tokens.get(index, f"[PAD{index}]") for index in range(size)],
            "token_type": [int(kinds.get(index, Kind.UNUSED)) for index in range(size)],
            "bos_token_id": self.tokenizer.bos_token_id,
            "unknown_token_id": self.tokenizer.unk_token_id,
            "padding_token_id": self.tokenizer.pad_token_id,
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
            **self._stops(stop_ids),
        }
        if self._is_spelt:
            keys["scores"] = keys["scores"][:size]
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}

    def remarks(self) -> Iterator[str]:
        if _steps(self._rules["normalizer"]) == [{"type": "NFC"}]:
            yield "llama.cpp doesn't normalise Unicode as this tokenizer does, so send it text in the usual form, NFC."

    def _stops(self, stop_ids: Collection[int]) -> dict[str, Any]:
        end = self.tokenizer.eos_token_id  # It goes first, since that key also gives a template its `eos_token`.
        ordered = sorted(stop_ids, key=lambda index: (index != end, self.tokens.get(index) in STOPS_BY_NAME, index))
        beyond = {self.tokens.get(index, str(index)) for index in ordered[len(STOP_KEYS) :]} - STOPS_BY_NAME
        if beyond:
            raise _refusal(f"a file names {len(STOP_KEYS)} stop tokens, which leaves out {some(sorted(beyond))}")
        # The list is for Ollama's own engine.
        return dict(zip(STOP_KEYS, ordered, strict=False)) | {"eos_token_ids": ordered or None}

    def _kinds(self) -> Iterator[tuple[int, Kind]]:
        """Where a token comes twice, the second holds."""
        yield from ((index, Kind.NORMAL) for index in self.tokens)
        if self._is_spelt:
            yield from ((self._model["vocab"][token], Kind.BYTE) for token in _byte_tokens())
        for token in self._rules["added_tokens"]:
            if token["special"] and token["content"] not in self._spoken:  # llama.cpp prints no control token.
                yield token["id"], Kind.CONTROL
            # Gemma lists its runs of spaces here, though merges make them. As a user's, they would be printed as marks.
            elif not (self._is_spelt and SPACE in self.tokens[token["id"]]):
                yield token["id"], Kind.USER_DEFINED

    def _check_model(self) -> None:
        if self._model["type"] != "BPE":
            raise _refusal(f"it is a {self._model['type']} tokenizer, not BPE")
        if not self._model["merges"]:
            raise _refusal("it has no merges")
        for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if self._model[setting]:
                raise _refusal(f"it has a {setting}")
        for token in self._rules["added_tokens"]:
            for flag in ("lstrip", "rstrip", "single_word"):
                if token[flag]:
                    raise _refusal(f"its token {token['content']!r} has {flag} set")

    def _byte_level(self) -> dict[str, Any]:
        normalizers = _steps(self._rules["normalizer"])
        if normalizers not in ([], [{"type": "NFC"}]):
            raise _refusal(f"it has the normalizer {some(step['type'] for step in normalizers)}")
        steps = _steps(self._rules["pre_tokenizer"])
        if not steps or steps[-1]["type"] != "ByteLevel":
            raise _refusal("its BPE is neither on bytes nor falls back on them")
        rules = ([pattern for step in steps for pattern in _patterns(step)], self._model["ignore_merges"])
        for name, known in PRE_TOKENIZERS.items():
            if rules == known:
                return {"model": "gpt2", "pre": name, "merges": list(map(" ".join, self._model["merges"]))}
        described = f"{brief(rules[0], 200)}, ignore_merges={rules[1]}"
        raise _refusal(f"its pre-tokenizer ({described}) is none of {', '.join(PRE_TOKENIZERS)}")

    def _sentencepiece(self, is_chat: bool) -> dict[str, Any]:
        missing = [token for token in _byte_tokens() if token not in self._model["vocab"]]
        if missing:
            raise _refusal(f"it has no token {some(missing)} to fall back on")
        # With `first`, a chat's text never gets the space: a template starts with a token, or else the check fails.
        has_prefix = {"always": True, "first": not is_chat, "never": False}[self._prefix_scheme()]
        return {"model": "llama", "pre": "default", "scores": self._scores(), "add_space_prefix": has_prefix}

    def _prefix_scheme(self) -> str:
        """Which of the texts between added tokens get a space in front."""
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        idle_split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        steps = [*_steps(self._rules["normalizer"]), *_steps(self._rules["pre_tokenizer"])]
        if steps in ([replace], [replace, idle_split]):
            return "never"
        if steps == [{"type": "Prepend", "prepend": SPACE}, replace]:
            return "always"
        for scheme in ("always", "first", "never"):
            if steps == [{"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}]:
                return scheme
        raise _refusal(f"it prepares a text by {brief(steps, 200)}, where llama.cpp only marks the spaces")

    def _scores(self) -> list[float]:
        """llama.cpp has no merges for these tokens. It joins the two neighbours whose token has the best score."""
        vocab, merges = self._model["vocab"], list(map(tuple, self._model["merges"]))
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(merges):
            ranks.setdefault(left + right, rank)
        listed, added = set(merges), self.tokenizer.get_added_vocab()
        for token in vocab.keys() - added.keys():
            for left, right in ((token[:cut], token[cut:]) for cut in range(1, len(token))):
                can_meet = all(part in vocab and (part in ranks or len(part) == 1) for part in (left, right))
                if can_meet and (left, right) not in listed and left not in added and right not in added:
                    raise _refusal(f"it never merges {left!r} and {right!r}, as SentencePiece and llama.cpp would")
        return [-float(ranks.get(self.tokens.get(index, ""), len(merges))) for index in range(self.size)]


def _byte_tokens() -> list[str]:
    return [f"<0x{byte:02X}>" for byte in range(256)]


def _steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    if rule and rule["type"] == "Sequence":
        return [step for inner in rule.get("normalizers") or rule.get("pretokenizers", ()) for step in _steps(inner)]
    return [rule] if rule else []


def _patterns(step: dict[str, Any]) -> list[str]:
    """What a step of a pre-tokenizer cuts out."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return [_GPT2] if step["use_regex"] else []
    if step["type"] == "Digits" and step["individual_digits"]:
        return [r"\p{N}"]
    if step["type"] == "Split" and step["behavior"] == "Isolated" and "Regex" in step["pattern"]:
        return [step["pattern"]["Regex"]]
    raise _refusal(f"its pre-tokenizer has the step {brief(step, 200)}")


def _refusal(reason: str) -> UserError:
    return UserError(f"--format gguf can't write this model's tokenizer for llama.cpp: {reason}.")
