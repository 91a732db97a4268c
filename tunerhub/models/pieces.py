"""A SentencePiece file as a `tokenizers` pipeline, which gives offsets and reloads in stock transformers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tunerhub.errors import UserError
from tunerhub.hub import Location
from tunerhub.textfile import read_json_object

_SPACE = "▁"
_PRIVATE_USE = 0x10F000
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


class SentencePieces:
    """Needs the extra `sentencepiece`. transformers' own converter turns user-defined pieces into added tokens,
    which gives the text after each a leading space that SentencePiece doesn't."""

    def __init__(self, location: Location, file: str) -> None:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        self._folder = location.download(file, "added_tokens.json", "special_tokens_map.json")
        if not (self._folder / file).is_file():
            raise UserError(f"{location.name} has no {file}. Name a tokenizer with model.tokenizer.")
        self._proto = ModelProto.FromString((self._folder / file).read_bytes())
        self._kinds = ModelProto.SentencePiece
        self.names: list[str] = [piece.piece for piece in self._proto.pieces]
        """The pieces by id. A control piece may be given another name here."""

    def backend(self, special: Sequence[str | AddedToken], spelled: Mapping[str, str] | None = None) -> Tokenizer:
        """The text is cut at `special`, and each part is encoded as SentencePiece would encode it alone.

        Special tokens that aren't pieces get the next ids. `spelled` maps text to the piece that is written for it.
        """
        spelled = spelled or {}
        whole = self._of_kind(self._kinds.USER_DEFINED)
        backend = Tokenizer(self._model({str(token) for token in special}, bool(whole)))
        backend.normalizer = normalizers.Sequence(
            [*(normalizers.Replace(text, piece) for text, piece in spelled.items()), *self._normalizers(whole)]
        )
        if whole:
            longest_first = "|".join(map(_escaped, sorted(whole, key=len, reverse=True)))
            # The second cut keeps the text <0x41> from being read as the piece for that byte.
            at_pieces = pre_tokenizers.Split(Regex(longest_first), "isolated")
            in_bytes = pre_tokenizers.Split(Regex("<0(?=x[0-9A-F]{2}>)"), "merged_with_previous")
            backend.pre_tokenizer = pre_tokenizers.Sequence([at_pieces, in_bytes])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._proto.normalizer_spec.add_dummy_prefix:
            steps.append(decoders.Strip(" ", left=1))
        backend.decoder = decoders.Sequence([*steps, *(decoders.Replace(new, old) for old, new in spelled.items())])
        backend.add_special_tokens(list(special))
        return backend

    def tokenizer(self, backend: Tokenizer, settings: Mapping[str, Any], **arguments: Any) -> PreTrainedTokenizerFast:
        """With the tokens that an earlier fine-tuning added, and their roles. `settings` is tokenizer_config.json."""
        listed = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
        added = {index: {"content": text} for text, index in self._read("added_tokens.json").items()} | listed
        named = self._read("special_tokens_map.json")
        roles = {role: _content(named.get(role) or settings.get(role)) for role in _ROLES}
        size = backend.get_vocab_size()
        for index in sorted(index for index in added if index >= size):
            text = added[index]["content"]
            special = added[index].get("special", text in roles.values())
            backend.add_tokens([AddedToken(text, special=special, normalized=False)])
            if backend.token_to_id(text) != index:
                raise UserError(f"{self._folder} gives the added token {text!r} the id {index}, which is not the next.")
        roles = {role: text for role, text in roles.items() if text and backend.token_to_id(text) is not None}
        return PreTrainedTokenizerFast(tokenizer_object=backend, **(arguments | roles))

    def _read(self, name: str) -> dict[str, Any]:
        return read_json_object(self._folder / name) if (self._folder / name).is_file() else {}

    def _of_kind(self, kind: int) -> list[str]:
        return [piece.piece for piece in self._proto.pieces if piece.type == kind]

    def _model(self, special: set[str], keeps_whole: bool) -> Any:
        trainer, pieces = self._proto.trainer_spec, self._proto.pieces
        # Control pieces must not match text. No text has a space by now, so a name that ends in one never does.
        hidden = set(self._of_kind(self._kinds.CONTROL)) - special
        names = [f"{name} " if name in hidden else name for name in self.names]
        if trainer.model_type == trainer.UNIGRAM:
            scored = [(name, piece.score) for name, piece in zip(names, pieces, strict=True)]
            return models.Unigram(scored, trainer.unk_id, byte_fallback=trainer.byte_fallback)
        if trainer.model_type != trainer.BPE:
            raise UserError(f"{self._folder} has a SentencePiece model that is neither BPE nor unigram.")
        scores = {piece.piece: piece.score for piece in pieces if piece.type == self._kinds.NORMAL}
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        return models.BPE(
            {name: index for index, name in enumerate(names)},
            merges,
            unk_token=self.names[trainer.unk_id],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=keeps_whole,  # No merge leads to a user-defined piece.
        )

    def _normalizers(self, whole: list[str]) -> list[Any]:
        spec = self._proto.normalizer_spec
        steps = []
        if spec.precompiled_charsmap:
            table = normalizers.Precompiled(spec.precompiled_charsmap)
            # User-defined pieces, such as the newline, escape the table, so they pass it in disguise.
            changed = sorted((piece for piece in whole if table.normalize_str(piece) != piece), key=len, reverse=True)
            disguises = {piece: chr(_PRIVATE_USE + number) for number, piece in enumerate(changed)}
            steps += [*(normalizers.Replace(piece, mask) for piece, mask in disguises.items()), table]
            steps += [normalizers.Replace(mask, piece) for piece, mask in disguises.items()]
        if spec.remove_extra_whitespaces:
            steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
        if spec.add_dummy_prefix:
            steps.append(normalizers.Prepend(_SPACE))
        return [*steps, normalizers.Replace(" ", _SPACE)]


def _escaped(text: str) -> str:
    """For Oniguruma, which gives a meaning to some of what Python's `re.escape` writes."""
    return re.sub(r"[^\w<>]", lambda match: f"\\x{{{ord(match.group()):x}}}", text)


def _content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token
