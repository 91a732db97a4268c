"""The prompts and stop tokens that llama.cpp makes of a file's metadata, worked out from that alone."""

import itertools
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tunerhub.export.gguf import template
from tunerhub.export.gguf.vocabulary import PRE_TOKENIZERS, SPACE, STOP_KEYS, STOPS_BY_NAME, Kind
from tunerhub.preprocessors.control import any_of
from tunerhub.preprocessors.messages import Conversation


class FileTokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._templates = {key: value for key, value in metadata.items() if key.startswith(template.KEY)}
        self._keys = keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._ids = {token: index for index, token in enumerate(keys["tokens"])}
        kinds = zip(keys["tokens"], keys["token_type"], strict=True)
        self._special = any_of(token for token, kind in kinds if kind in (Kind.CONTROL, Kind.USER_DEFINED))
        self._bpe = self._byte_level() if keys["model"] == "gpt2" else None

    def stop_ids(self) -> set[int]:
        """Those on which both llama.cpp and Ollama's own engine stop."""
        named = {self._keys.get(key) for key in STOP_KEYS} | {self._ids.get(token) for token in STOPS_BY_NAME}
        return {index for index in self._keys.get("eos_token_ids", ()) if index in named}

    def prompt_ids(self, asked: Conversation) -> list[int]:
        """Without a template, the last message is the prompt."""
        text = asked.messages[-1]["content"]
        if self._templates:
            text = self._render(asked).removeprefix(self._text("bos") if self._keys["add_bos_token"] else "")
        start = [self._keys["bos_token_id"]] if self._keys["add_bos_token"] else []
        return start + self._encode(text)

    def _render(self, asked: Conversation) -> str:
        for_tools = self._templates.get(f"{template.KEY}.tool_use") if asked.tools else None
        bare = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        return bare.apply_chat_template(
            asked.messages,
            asked.tools or None,
            chat_template=for_tools or self._templates[template.KEY],
            add_generation_prompt=True,
            tokenize=False,
            bos_token=self._text("bos"),
            eos_token=self._text("eos"),
            **template.SERVER_VARIABLES,
        )

    def _text(self, role: str) -> str:
        index = self._keys.get(f"{role}_token_id")
        return "" if index is None else self._keys["tokens"][index]

    def _encode(self, text: str) -> list[int]:
        ids = []
        for piece, special in itertools.zip_longest(self._special.split(text), self._special.findall(text)):
            if piece:
                ids += self._bpe.encode(piece).ids if self._bpe else self._by_scores(piece)
            if special:
                ids.append(self._ids[special])
        return ids

    def _byte_level(self) -> Tokenizer:
        patterns, ignores_merges = PRE_TOKENIZERS[self._keys["pre"]]
        merges = [tuple(merge.split(" ")) for merge in self._keys["merges"]]
        bpe = Tokenizer(models.BPE(self._ids, merges, ignore_merges=ignores_merges))
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        bpe.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
        return bpe

    def _by_scores(self, text: str) -> list[int]:
        """SentencePiece's BPE, in the plainest way, since the texts are short."""
        pieces = list((" " + text if self._keys["add_space_prefix"] else text).replace(" ", SPACE))
        while True:
            joined = (self._ids.get(left + right) for left, right in itertools.pairwise(pieces))
            found = [(-self._keys["scores"][index], at) for at, index in enumerate(joined) if index is not None]
            if not found:
                break
            _, at = min(found)
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        spelt = ([piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
        return [self._ids[token] for tokens in spelt for token in tokens]
