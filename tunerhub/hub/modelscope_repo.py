"""A repository on ModelScope's hub at one revision, through the official client.

The client's `download_repo` fetches, checks and locks the files. Three things that it lacks are done here:

- It overwrites a branch's folder as the branch moves. So a revision is first resolved to a commit.
- It keeps no listing, and offline takes any folder that isn't empty for the whole repository. So the listing is kept,
  which tells a missing file from one that doesn't exist, and holds the digests that identify a model.
- It downloads each revision anew. So a file that another revision has is linked.
"""

import hashlib
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from filelock import FileLock

from tunerhub import console, disk
from tunerhub.errors import UserError
from tunerhub.hub.failures import explained

Kind = Literal["model", "dataset"]

_DEFAULT_BRANCH = "master"
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
LOG_IN = "run `ms-hub login` or set MODELSCOPE_API_TOKEN"
_WORTH_TELLING_BYTES = 50_000_000


class File(NamedTuple):
    size: int
    sha256: str


class _Listing(NamedTuple):
    revision: str
    files: dict[str, File]


class _Unreachable(UserError):
    pass


@dataclass(frozen=True)
class Repository:
    id: str
    kind: Kind
    revision: str
    """A commit, or the branch or tag that was asked for if the hub names no commit with the same files."""
    files: dict[str, File]
    folder: Path
    """Holds those of the files that have been fetched."""
    subject: str
    """How messages name the repository."""

    def fetch(self, names: Iterable[str]) -> Path:
        # The client would read all of a cached file to check it, at every start.
        lacking = [name for name in names if not (self._has(name) or self._link(name))]
        if lacking:
            self._download(lacking)
        return self.folder

    def _has(self, name: str) -> bool:
        path = self.folder / name
        return path.is_file() and path.stat().st_size == self.files[name].size

    def _link(self, name: str) -> bool:
        """Link the same file from another revision, so that an edit to a README costs no download of weights."""
        size, sha256 = self.files[name]
        for other in [folder / name for folder in self.folder.parent.glob("*")]:
            with suppress(OSError), other.open("rb") as file:
                if other.stat().st_size == size and hashlib.file_digest(file, "sha256").hexdigest() == sha256:
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.folder / name).hardlink_to(other)
                    return True
        return False

    def _download(self, names: list[str]) -> None:
        """The client locks each file, checks its digest and renames it into place, so ranks may race here."""
        size = sum(self.files[name].size for name in names)
        if size >= _WORTH_TELLING_BYTES:
            console.say(f"downloading {size / 1e6:,.0f} MB of {self.id} from ModelScope")
        entries = [{"Path": name, "Size": self.files[name].size, "Sha256": self.files[name].sha256} for name in names]
        hub = api(self.subject)
        try:
            with quiet():
                # Without `local_dir` it would use an older client's folder, whatever revision that holds.
                hub.download_repo(self.id, self.kind, revision=self.revision, local_dir=self.folder, file_list=entries)
        except (client(self.subject).HubError, OSError) as error:
            name, failure = min(getattr(error, "failed_files", {names[0]: error}).items())
            reason = explained(failure)
            raise UserError(f"{self.subject}: {name} could not be fetched from ModelScope ({reason}).") from error


def open_repository(repo: str, kind: Kind, revision: str | None, subject: str) -> Repository:
    if not _ID.fullmatch(repo):
        raise UserError(f"{subject} is neither a local path nor a ModelScope id (owner/name).")
    home = Path(client(subject).HubConfig().cache_dir, f"{kind}s", repo.replace("/", "--"))
    asked = revision or _DEFAULT_BRANCH
    listing = _read_listing(home, asked)
    if listing is None or not _COMMIT.fullmatch(asked):
        try:
            listing = _resolve(repo, kind, asked, subject)
        except _Unreachable as error:
            if listing is None:
                raise UserError(f"{error} There is no cached copy of {asked!r}.") from error
            console.note(f"ModelScope can't be reached, so {repo} is as it was when last fetched.")
        else:
            _write_listing(home, asked, listing)
            _write_listing(home, listing.revision, listing)
    pinned, files = listing
    snapshot = pinned if _COMMIT.fullmatch(pinned) else f"files-{digest(files)}"
    return Repository(repo, kind, pinned, files, home / "snapshots" / snapshot, subject)


def digest(files: dict[str, File]) -> str:
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:24]


def _resolve(repo: str, kind: Kind, revision: str, subject: str) -> _Listing:
    entries = _list(repo, kind, revision, subject)
    files = _files(entries)
    if not files:
        if revision != _DEFAULT_BRANCH and _list(repo, kind, _DEFAULT_BRANCH, subject):
            raise UserError(f"{subject} has no revision {revision!r} on ModelScope.")
        noun = "model" if kind == "model" else "data set"
        raise UserError(f"{subject} is neither a local path nor a {noun} on ModelScope. If it is private, {LOG_IN}.")
    if _COMMIT.fullmatch(revision):
        return _Listing(revision, files)
    # The client tells only each file's last commit. The newest is the head, unless that merged or only deleted.
    newest = max(entry.get("CommittedDate") or 0 for entry in entries)
    heads = {str(entry.get("Revision")) for entry in entries if (entry.get("CommittedDate") or 0) == newest}
    for commit in sorted(filter(_COMMIT.fullmatch, heads)):
        if _files(_list(repo, kind, commit, subject)) == files:
            return _Listing(commit, files)
    return _Listing(revision, files)


def _list(repo: str, kind: Kind, revision: str, subject: str) -> list[dict[str, Any]]:
    """Empty if there is no such repository or revision."""
    module = client(subject)
    try:
        with quiet():
            # The newer `list_repo_files` makes the same request, but leaves out the commits.
            return api(subject).legacy.list_repo_files(repo, kind, revision)
    except (module.NotExistError, module.InvalidParameter):
        return []
    except (module.AuthenticationError, module.PermissionDeniedError) as error:
        raise UserError(f"{subject} is private or gated on ModelScope. Get access there, then {LOG_IN}.") from error
    except (module.HubError, OSError) as error:
        reason = explained(error)
        raise _Unreachable(f"{subject} is not local, and ModelScope did not supply it ({reason}).") from error


def _files(entries: list[dict[str, Any]]) -> dict[str, File]:
    """A path that would lead out of the cache is no file of the repository's."""
    blobs = {str(entry.get("Path")): entry for entry in entries if entry.get("Type") != "tree"}
    return {
        path: File(int(entry.get("Size") or 0), entry.get("Sha256") or "")
        for path, entry in sorted(blobs.items())
        if not (Path(path).anchor or ".." in Path(path).parts)
    }


def _listing_file(home: Path, revision: str) -> Path:
    return home / "tunerhub" / f"{quote(revision, safe='')}.json"


def _read_listing(home: Path, revision: str) -> _Listing | None:
    try:
        pinned, files = json.loads(_listing_file(home, revision).read_bytes())
    except (OSError, ValueError):
        return None
    return _Listing(pinned, {name: File(*file) for name, file in files.items()})


def _write_listing(home: Path, revision: str, listing: _Listing) -> None:
    if _read_listing(home, revision) != listing:
        path = _listing_file(home, revision)
        with disk.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                disk.write_text(path, json.dumps(listing))


def client(subject: str) -> ModuleType:
    try:
        import modelscope_hub
    except ImportError as error:
        raise UserError(f"{subject} needs ModelScope's client. Install tunerhub's extra `modelscope`.") from error
    return modelscope_hub


def api(subject: str) -> Any:
    """With a config of its own, since the default one keeps the environment as it first found it."""
    module = client(subject)
    return module.HubApi(module.HubConfig())


@contextmanager
def quiet() -> Iterator[None]:
    """The client logs each retry, and has no switch for its progress bars, which would litter a log file."""
    logger = logging.getLogger("modelscope_hub")
    level = logger.level
    watched = console.stderr.is_terminal or console.stderr.is_jupyter
    logger.setLevel(logging.CRITICAL)
    try:
        with nullcontext() if watched else redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)
