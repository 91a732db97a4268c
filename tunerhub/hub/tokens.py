"""Whether a Hugging Face token may write to a repository, by what the hub says of it. In doubt, it may."""

from collections.abc import Mapping
from typing import Any

_KNOWN_ENTITIES = ("user", "org", "model", "dataset", "space")


def why_not_writable(account: Mapping[str, Any], repo: str, exists: bool) -> str | None:
    """`account` is the answer to `whoami`."""
    token, owner = (account.get("auth") or {}).get("accessToken") or {}, repo.partition("/")[0]
    if token.get("role") == "read":
        return "the token is read-only"
    scopes = (token.get("fineGrained") or {}).get("scoped")
    if scopes is not None and not any(_allows_writing(scope, repo) for scope in scopes):
        return f"the fine-grained token has no write access to {repo} or to {owner}'s repositories"
    if token.get("role") == "write" and not exists and "orgs" in account:
        owners = [account, *(org for org in account["orgs"] if org.get("roleInOrg") != "read")]
        if owner.lower() not in [str(one.get("name")).lower() for one in owners]:
            return f"the token is {account.get('name')}'s, who can't make a repository under {owner}"
    return None


def _allows_writing(scope: Mapping[str, Any], repo: str) -> bool:
    entity = scope.get("entity") or {}
    is_known = entity.get("type") in _KNOWN_ENTITIES and entity.get("name")
    covers = not is_known or entity["name"].lower() in (repo.lower(), repo.lower().partition("/")[0])
    return covers and any(one.startswith("repo.") and one.endswith(".write") for one in scope.get("permissions") or ())
