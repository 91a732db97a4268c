"""A file on Hugging Face's hub that is read where it is, a block at a time.

`HfFileSystem` does that too, but takes whatever a server sends for the range that it asked for. From a mirror that
ignores ranges, that would be the wrong rows.
"""

import io
import os
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tunerhub.hub.failures import explained
from tunerhub.textfile import File

BLOCK_BYTES = 1 << 21
_BLOCKS_KEPT = 4  # Parquet reads from a place in each column.
_TIMEOUT_SECONDS = 30


def data_file(repo: str, commit: str, name: str) -> File:
    """The copy in the hub's cache, if there is one."""
    cached = huggingface_hub.try_to_load_from_cache(repo, name, revision=commit, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else RemoteFile(repo, commit, name)


class RemoteFile:
    """A `File`. Whatever goes wrong in reading it is an `OSError`."""

    parent = Path()

    def __init__(self, repo: str, commit: str, name: str) -> None:
        self.name = PurePosixPath(name).name
        self._label = f"{repo}/{name}"
        self._url = huggingface_hub.hf_hub_url(repo, name, repo_type="dataset", revision=commit)
        self._size: int | None = None
        self._blocks: dict[int, bytes] = {}
        """The latest that were used, with the very latest last."""

    def __str__(self) -> str:
        return self._label

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        return io.BufferedReader(_Blocks(self))

    def stat(self) -> os.stat_result:
        if self._size is None:
            self.block(0)
        return os.stat_result((0, 0, 0, 0, 0, 0, self._size or 0, 0, 0, 0))

    def block(self, index: int) -> bytes:
        try:
            block = self._blocks.pop(index, None) or self._request(index * BLOCK_BYTES)
        except Exception as error:  # Which kinds there are depends on the client's HTTP library.
            raise OSError(explained(error)) from error
        self._blocks = dict([*self._blocks.items(), (index, block)][-_BLOCKS_KEPT:])
        return block

    def _request(self, start: int) -> bytes:
        end = start + BLOCK_BYTES
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = huggingface_hub.get_session()
        with session.stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code == 416 and not start:  # An empty file has no first byte.
                self._size = 0
                return b""
            huggingface_hub.hf_raise_for_status(response)
            is_part = response.status_code == 206
            self._size = int(response.headers["Content-Range" if is_part else "Content-Length"].rpartition("/")[2])
            reached = start if is_part else 0
            block = bytearray()
            for chunk in response.iter_bytes():
                block += chunk[max(0, start - reached) : end - reached]
                reached += len(chunk)
                if reached >= end and not is_part:
                    break
        if len(block) != min(end, self._size) - start:
            raise OSError(f"the hub sent only {len(block):,} bytes of a block")
        return bytes(block)


class _Blocks(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._file.stat().st_size
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.stat().st_size:
            return 0
        index, start = divmod(self._position, BLOCK_BYTES)
        part = self._file.block(index)[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
