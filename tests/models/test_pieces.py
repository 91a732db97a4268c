"""The converted tokenizers against SentencePiece itself, on text that the reference files don't have."""

import json
import random
import shutil
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from tunerhub import Location, SentencePieces, UserError

FILES = sorted((Path(__file__).parents[2] / "plugins").glob("*/tests/data/*/*.model"))
BITS = [
    *(
        "the",
        "Citizen",
        "speak",
        "ll",
        "e",
        "ss",
        "philosophy",
        "你好",
        "今天天气",
        "猫",
        "🙂",
        "é",
        "Ａ",
        "①",
        "…",
        "ﬁ",
    ),
    *(
        " ",
        " ",
        "  ",
        "     ",
        "\n",
        "\t",
        "\r\n",
        "\u3000",
        "\xa0",
        "\x00",
        "\x1b",
        "\u200b",
        "▁",
        "12",
        "０",
        "，",
        "？",
    ),
    *(".", "...", "-", "---", "```", "+", "<", ">", "<b>", "</b>", "<n>", "<0x41>", "<s>", "</s>", "<reserved_106>"),
]


def converted(file):
    return SentencePieces(Location(str(file.parent), file.parent), file.name)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_ids_and_decoding_are_sentencepieces(file):
    reference, backend = SentencePieceProcessor(model_file=str(file)), converted(file).backend([])
    backend = type(backend).from_str(backend.to_str())
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(BITS, k=rng.randint(2, 12)))
        ids = reference.encode(text)
        assert backend.encode(text).ids == ids, ascii(text)
        assert backend.decode(ids) == reference.decode(ids), ascii(text)


def test_tokens_that_an_earlier_fine_tuning_added_are_kept():
    folder = Path(shutil.copytree(FILES[0].parent, "model"))
    (folder / "added_tokens.json").write_text(json.dumps({"[PAD]": 448, "word": 449}))
    pieces = converted(folder / FILES[0].name)
    tokenizer = pieces.tokenizer(pieces.backend(["</s>"]), {"pad_token": "[PAD]"})
    assert (tokenizer.pad_token_id, tokenizer.encode("word</s>")) == (448, [449, 2])
    (folder / "added_tokens.json").write_text(json.dumps({"[PAD]": 450}))
    with pytest.raises(UserError, match="the id 450, which is not the next"):
        pieces.tokenizer(pieces.backend([]), {})
