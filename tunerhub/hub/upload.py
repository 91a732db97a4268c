"""Putting a folder on Hugging Face's hub or ModelScope's, through their own clients."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from tunerhub.errors import RunError, UserError, some
from tunerhub.hub import modelscope_repo
from tunerhub.hub.failures import explained
from tunerhub.hub.names import MODELSCOPE, split_prefix

_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MESSAGE = "Upload a model exported by tunerhub"
# What the hubs put in a repository when it is made.
_INITIAL_FILES = {".gitattributes", "README.md", "configuration.json"}
_KNOWN_ENTITIES = ("user", "org", "model", "dataset", "space")


@dataclass
class Destination(ABC):
    name: str
    repo: str
    public: bool
    overwrite: bool

    def check(self) -> bool:
        """Whether the repository exists. Refuses one that would show or lose more than the user has asked for."""
        with self._reporting(UserError, "can't be uploaded to"):
            account = self._account()
            existing = self._look()
            self._check_rights(account, exists=existing is not None)
        if existing is None:
            return False
        private, files = existing
        if not (private or self.public):
            raise UserError(f"{self.name} exists and is public. Allow that with --public, or name another repository.")
        held = sorted(files - _INITIAL_FILES)
        if held and not self.overwrite:
            raise UserError(f"{self.name} already holds {some(held)}. Replace its files with --overwrite.")
        if self.public and private:
            raise UserError(f"{self.name} exists and is private. Make it public on the hub, or leave out --public.")
        return True

    def upload(self, folder: Path) -> None:
        """The repository then holds these files and no others, so that no older weights can shadow them."""
        exists = self.check()
        with self._reporting(RunError, f"did not take the upload, though the export is whole in {folder}"):
            self._send(folder, exists)
        # ModelScope's client only logs a deletion that the hub refuses.
        with self._reporting(RunError, "took the upload, but could not be listed to check it"):
            _, held = self._look() or (True, set())
        sent = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        left = sorted(held - sent - {".gitattributes"})
        if left:
            raise RunError(
                f"{self.name} took the upload, but did not delete {some(left, 12)}, which may be loaded in place of "
                f"the new files. Delete them on the hub. The export is whole in {folder}."
            )

    @contextmanager
    def _reporting(self, kind: type[Exception], what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each client has errors of its own, and lets those of its HTTP library through.
            raise kind(f"{self.name} {what} ({explained(error)}).") from error

    @abstractmethod
    def _account(self) -> Any:
        """Who is logged in."""

    @abstractmethod
    def _check_rights(self, account: Any, exists: bool) -> None: ...

    @abstractmethod
    def _look(self) -> tuple[bool, set[str]] | None:
        """Whether it is private, and its files; None if there is no such repository."""

    @abstractmethod
    def _send(self, folder: Path, exists: bool) -> None: ...


class _HuggingFace(Destination):
    def _account(self) -> Any:
        if not huggingface_hub.get_token():
            raise UserError(f"uploading to {self.name} needs a login. Run `hf auth login`, or set HF_TOKEN.")
        return huggingface_hub.HfApi().whoami()

    def _check_rights(self, account: Any, exists: bool) -> None:
        reason = _why_not_writable(account, self.repo, exists)
        if exists and not reason and self._refuses_writing():
            reason = "the hub does not let this token write to it"
        if reason:
            raise UserError(
                f"{self.name} can't be uploaded to: {reason}. "
                "Give a token with write access to `hf auth login`, or set HF_TOKEN to one."
            )

    def _refuses_writing(self) -> bool:
        try:
            huggingface_hub.HfApi().auth_check(self.repo, write=True)
        except HfHubHTTPError as error:
            return error.response.status_code in (401, 403)  # A mirror may not know this call.
        return False

    def _look(self) -> tuple[bool, set[str]] | None:
        try:
            about = huggingface_hub.HfApi().model_info(self.repo)
        except RepositoryNotFoundError:
            return None
        return bool(about.private), {file.rfilename for file in about.siblings or ()}

    def _send(self, folder: Path, exists: bool) -> None:
        api = huggingface_hub.HfApi()
        if not exists:
            api.create_repo(self.repo, private=not self.public)
        stale = "*" if exists else None
        api.upload_folder(repo_id=self.repo, folder_path=folder, commit_message=_MESSAGE, delete_patterns=stale)


def _why_not_writable(account: Mapping[str, Any], repo: str, exists: bool) -> str | None:
    """By Hugging Face's answer to `whoami`. In doubt, a token may write."""
    token = (account.get("auth") or {}).get("accessToken") or {}
    owner = repo.partition("/")[0]
    if token.get("role") == "read":
        return "the token is read-only"
    scopes = (token.get("fineGrained") or {}).get("scoped")
    if scopes is not None and not any(_allows_writing(scope, repo) for scope in scopes):
        return f"the fine-grained token has no write access to {repo} or to {owner}'s repositories"
    if token.get("role") == "write" and not exists and "orgs" in account:
        writable = [account, *(org for org in account["orgs"] if org.get("roleInOrg") != "read")]
        if owner.lower() not in [str(namespace.get("name")).lower() for namespace in writable]:
            return f"the token is {account.get('name')}'s, who can't make a repository under {owner}"
    return None


def _allows_writing(scope: Mapping[str, Any], repo: str) -> bool:
    entity = scope.get("entity") or {}
    is_known = entity.get("type") in _KNOWN_ENTITIES and entity.get("name")
    if is_known and entity["name"].lower() not in (repo.lower(), repo.lower().partition("/")[0]):
        return False
    return any(right.startswith("repo.") and right.endswith(".write") for right in scope.get("permissions") or ())


class _ModelScope(Destination):
    def _account(self) -> Any:
        if not modelscope_repo.client(self.name).HubConfig().token:
            raise UserError(f"uploading to {self.name} needs a login: {modelscope_repo.LOG_IN}.")
        with modelscope_repo.quiet():
            return modelscope_repo.api(self.name).whoami()

    def _check_rights(self, account: Any, exists: bool) -> None:
        """ModelScope's client can't ask what a token may do."""

    def _look(self) -> tuple[bool, set[str]] | None:
        api = modelscope_repo.api(self.name)
        client = modelscope_repo.client(self.name)
        with modelscope_repo.quiet():
            try:
                about = api.get_repo(self.repo, "model")
            except client.NotExistError:
                return None
            files = {file.path for file in api.list_repo_files(self.repo, "model") if file.type != "tree"}
        return about.visibility == client.Visibility.PRIVATE, files

    def _send(self, folder: Path, exists: bool) -> None:
        api = modelscope_repo.api(self.name)
        with modelscope_repo.quiet():
            if not exists:  # Left to itself, the client would declare the model Apache-2.0.
                api.create_repo(self.repo, "model", visibility="public" if self.public else "private", license="other")
            options = {"commit_message": _MESSAGE, "use_cache": False, "sync_remote_repo": exists}
            api.upload_folder(self.repo, "model", folder, **options)


def destination(name: str, hub: str, public: bool, overwrite: bool) -> Destination:
    """`hub` is for a name with no prefix."""
    chosen, repo = split_prefix(name, repr(name))
    if not _ID.fullmatch(repo):
        raise UserError(f"{name!r} is not a repository. Write owner/name, or {MODELSCOPE}://owner/name.")
    return (_ModelScope if (chosen or hub) == MODELSCOPE else _HuggingFace)(name, repo, public, overwrite)
