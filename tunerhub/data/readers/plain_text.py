"""Plain text. A file is one document, which the text preprocessor splits into windows, or else each line is one."""

from collections.abc import Iterator
from typing import IO

from tunerhub.data.readers.marks import MarkedText
from tunerhub.data.readers.request import Request
from tunerhub.data.rows import MAX_ROW_CHARACTERS, Row, too_long
from tunerhub.textfile import most_characters, open_text

# A tokenizer needs about a hundred bytes for each character, so a longer file is read as several documents.
DOCUMENT_CHARACTERS = 2_000_000
_BLOCK = 1 << 16


def read(request: Request, encoding: str) -> Iterator[Row]:
    with open_text(request.path, encoding) as opened:
        file, line = _at_start(opened, request)
        limit = most_characters(request.path)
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


def read_lines(request: Request, encoding: str) -> Iterator[Row]:
    """A row for each line that isn't blank, without its line end."""
    with open_text(request.path, encoding) as opened:
        file, line = _at_start(opened, request)
        rest = ""
        while (block := file.read(_BLOCK)) or rest:
            unused = len(rest) + len(block)
            *texts, rest = (rest + (block or "\n")).split("\n")
            for text in texts:
                mark = (*file.mark(unused), line)
                # Joining files leaves byte order marks at the starts of lines, and DOS tools end a file with Ctrl-Z.
                content = text.lstrip("\ufeff").rstrip("\x1a")
                if content.strip():
                    yield Row(request.place(line), {"text": content}, mark=mark)
                unused -= len(text) + 1
                line += 1
            if len(rest) > MAX_ROW_CHARACTERS:
                raise too_long(request.place(line))


def _at_start(opened: IO[str], request: Request) -> tuple[MarkedText, int]:
    """The file at the row to begin with, and that row's line."""
    file = MarkedText(opened)
    if not request.start:
        return file, 1
    cookie, characters, line = request.start
    file.go_to(cookie, characters)
    return file, line


def _last_break(text: str) -> int:
    for mark in ("\n\n", "\n", " "):
        index = text.rfind(mark, len(text) // 2)
        if index >= 0:
            return index + len(mark)
    return len(text)
