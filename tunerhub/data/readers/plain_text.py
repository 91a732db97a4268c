"""Plain text. A file is one document, which the text preprocessor splits into windows."""

from collections.abc import Iterator

from tunerhub.data.readers.marks import MarkedText
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import Row, too_long
from tunerhub.textfile import most_characters, open_text

# A tokenizer needs about a hundred bytes for each character, so a longer file is read as several documents.
DOCUMENT_CHARACTERS = 2_000_000


def read(request: Request, encoding: str) -> Iterator[Row]:
    with open_text(request.path, encoding) as opened:
        file = MarkedText(opened)
        limit = most_characters(request.path)
        line = 1
        if request.start:
            cookie, characters, line = request.start
            file.go_to(cookie, characters)
        text = ""
        unbroken = 0
        while text := text + file.read(DOCUMENT_CHARACTERS - len(text)):
            end = len(text) if len(text) < DOCUMENT_CHARACTERS else _last_break(text)
            unbroken = 0 if "\n" in text else unbroken + end
            if unbroken > limit:
                raise too_long(request.place(line))
            mark = (*file.mark(len(text)), line)
            if text[:end].strip():
                yield Row(request.place(line), {"text": text[:end]}, divisible=True, mark=mark)
            line += text.count("\n", 0, end)
            text = text[end:]


def _last_break(text: str) -> int:
    for mark in ("\n\n", "\n", " "):
        index = text.rfind(mark, len(text) // 2)
        if index >= 0:
            return index + len(mark)
    return len(text)
