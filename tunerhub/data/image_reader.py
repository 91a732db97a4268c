"""What a row gives for an image, to the image: a path, a data URI, bytes, Pillow's object, or a URL."""

import base64
import re
import stat
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import Request, url2pathname, urlopen

import PIL.Image

from tunerhub.data import photos
from tunerhub.data.images import Embedded, Image, digest_of
from tunerhub.errors import RowError, brief, cause

Stamp = tuple[str, list[int]]
"""A file's path, and what changes when it is written. The latter is empty if there is no such file."""

_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"https?://", re.IGNORECASE)
# How JPEG, PNG, WebP and GIF files start in base64.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|UklGR|R0lGOD)[\w+/=\s-]{24,}", re.ASCII)
_TIMEOUT_SECONDS = 30
_TOO_LARGE = f"is larger than the limit of {photos.MAX_BYTES:,} bytes"


class ImageReader:
    """Until it is told the folder of a user's own row, it reads no path and fetches no URL."""

    def __init__(self, image_folder: str | None = None, fetch_urls: bool = False) -> None:
        self.image_folder = Path(image_folder).expanduser().absolute() if image_folder else None
        self.fetch_urls = fetch_urls
        self.folder: Path | None = None
        """Where the row being read came from."""
        self.stamps: list[Stamp] = []
        """Of the files that it has looked for in that row."""

    def begin_row(self, folder: Path) -> None:
        self.folder, self.stamps = folder, []

    @property
    def start(self) -> Path:
        """Where relative paths start."""
        return self.image_folder or self.folder or Path()

    def read(self, given: Any, number: int) -> Image:
        """`number` is the image's among those of its row."""
        name = f"image {number}"
        try:
            content = self._content(given)
            if isinstance(content, Path):
                name = f"the image {content}"
            data = self._file(content) if isinstance(content, Path) else content.data
            if len(data) > photos.MAX_BYTES:
                raise RowError(_TOO_LARGE)
            return Image(content, digest_of(data), *photos.size_of(data))
        except RowError as error:
            raise RowError(f"{name} {error}") from error

    def _content(self, given: Any) -> Path | Embedded:
        if isinstance(given, bytes):
            return Embedded(given)
        if isinstance(given, PIL.Image.Image):
            try:
                return Embedded(photos.as_file(photos.as_seen(given)))
            except OSError as error:  # It is read from its file only now.
                raise RowError(f"is damaged or cut short ({cause(error)})") from error
        if not isinstance(given, str | Path):
            raise RowError(f"must be a path, a data URI or a file's bytes, but is {brief(given, 40)}")
        text = str(given).strip()
        header = _DATA_URI.match(text)
        if header or _BASE64.fullmatch(text):
            return Embedded(_from_base64(text[header.end() if header else 0 :]))
        if self.folder is None:
            raise RowError("must be a data URI in base64. No path is read here, and no URL is fetched")
        if _URL.match(text):
            return Embedded(self._fetched(text))
        # A backslash is Windows' separator, wherever the row is read.
        path = url2pathname(urlsplit(text).path) if text.startswith("file:") else text.replace("\\", "/")
        if len(path) > 4096 or "\0" in path:
            raise RowError(f"is neither a path nor a data URI in base64: {brief(text, 40)}")
        expanded = Path(path).expanduser() if path.startswith("~/") else Path(path)
        return (self.start / expanded).absolute()

    def _file(self, path: Path) -> bytes:
        self.stamps.append(stamp(path))
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise RowError("is not a file")
            if status.st_size > photos.MAX_BYTES:
                raise RowError(_TOO_LARGE)
            return path.read_bytes()
        except FileNotFoundError:
            raise RowError(
                "does not exist. A relative path starts at the data file's folder, or at dataset.image_folder"
            ) from None
        except OSError as error:
            raise RowError(f"can't be read: {error.strerror}") from error

    def _fetched(self, url: str) -> bytes:
        shown = brief(url.partition("?")[0])  # A query may hold a signature.
        if not self.fetch_urls:
            raise RowError(f"is the URL {shown}, which is fetched only with dataset.fetch_urls=true")
        try:
            with urlopen(Request(url, headers={"User-Agent": "tunerhub"}), timeout=_TIMEOUT_SECONDS) as response:
                return response.read(photos.MAX_BYTES + 1)
        except (OSError, HTTPException, ValueError) as error:
            raise RowError(f"can't be fetched from {shown} ({cause(error)})") from error


def stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return str(path), []
    return str(path), [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _from_base64(text: str) -> bytes:
    bare = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise RowError("is not valid base64") from None
