"""The answers so far, in a file beside the result. A first line says what they belong to, then each has a line."""

import json
import os
import time
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, Self

from tunerhub import disk
from tunerhub.commands.predict.predictor import Outcome
from tunerhub.errors import UserError, brief

_FORMAT = {"tunerhub predict": 1}
_SYNC_SECONDS = 10  # A kill loses nothing that is flushed. A power cut may lose this much.


class Progress:
    def __init__(self, result: Path) -> None:
        self.path = result.with_name(f".progress-{result.name}")
        self.began_with: dict[str, Any] | None = None
        """What decided the answers that it has. None if there is no file."""
        self.checksum: int | None = None
        """Of the finished result, which may or may not have got its name."""
        self.done = 0
        self._offsets = array("q")  # Of each row's line, or 0. It is all that grows with the data.
        self._file: IO[bytes] | None = None
        self._end = 0

    def __enter__(self) -> Self:
        if os.path.lexists(self.path):
            self._open()
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse to go on with other settings. They are by name, and a digest's name starts with `the`."""
        for name, then in (self.began_with or {}).items():
            if settings.get(name) != then:
                values = "" if name.startswith("the ") else f" from {brief(then)} to {brief(settings.get(name))}"
                raise UserError(
                    f"{name} changed{values} since {self.path} was begun, so it can't be resumed. "
                    "Change that back, or delete the file to start again."
                )

    def has(self, number: int) -> bool:
        return number < len(self._offsets) and self._offsets[number] > 0

    def outcome(self, number: int) -> Outcome:
        assert self._file
        self._file.seek(self._offsets[number])
        return json.loads(self._file.readline())["outcome"]

    def record(self, settings: dict[str, Any], outcomes: Iterable[tuple[int, Outcome]]) -> None:
        """The file is made for the first outcome, so a start that fails sooner leaves nothing to resume."""
        synced_at = time.monotonic()
        for number, outcome in outcomes:
            if self._file is None:
                disk.write_text(self.path, json.dumps(_FORMAT | {"settings": settings}) + "\n")
                self._open()
            offset = self._end
            is_due = time.monotonic() - synced_at > _SYNC_SECONDS
            self._append({"row": number, "outcome": outcome}, sync=is_due)
            self._note(number, offset)
            synced_at = time.monotonic() if is_due else synced_at

    def record_result(self, checksum: int) -> None:
        self._append({"checksum": checksum}, sync=True)

    def delete(self) -> None:
        self._close()
        with disk.writing(self.path):
            self.path.unlink()

    def _open(self) -> None:
        with disk.writing(self.path):
            with self.path.open("rb") as file:
                self._read(file)
            self._file = self.path.open("r+b")

    def _close(self) -> None:
        if self._file:
            with disk.writing(self.path):
                self._file.close()

    def _append(self, entry: dict[str, Any], sync: bool) -> None:
        assert self._file
        line = json.dumps(entry).encode() + b"\n"
        with disk.writing(self.path):
            self._file.seek(self._end)
            self._file.write(line)
            self._file.truncate()  # What a kill left of a line may be longer.
            self._file.flush()
            if sync:
                os.fsync(self._file.fileno())
        self._end += len(line)

    def _read(self, file: IO[bytes]) -> None:
        header = _parsed(file.readline(1 << 20))
        if not (header.items() >= _FORMAT.items() and isinstance(header.get("settings"), dict)):
            raise UserError(f"{self.path} is in the way, and this tunerhub did not write it. Move it elsewhere.")
        self.began_with = header["settings"]
        self._end = file.tell()
        for line in file:
            entry = _parsed(line)
            if "outcome" in entry:
                self._note(entry["row"], self._end)
            elif "checksum" in entry:
                self.checksum = entry["checksum"]
            else:
                break
            self._end += len(line)

    def _note(self, number: int, offset: int) -> None:
        self._offsets.extend([0] * (number + 1 - len(self._offsets)))
        self._offsets[number] = offset
        self.done += 1


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty for a line that was not written to its end."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if line.endswith(b"\n") and isinstance(entry, dict) else {}
