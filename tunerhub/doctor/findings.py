"""What the doctor reports, in a form that can be pasted into a bug report."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY|WEBHOOK", re.IGNORECASE)
_SHORTEST_SECRET = 8  # TOKENIZERS_PARALLELISM=false is none.


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


@dataclass
class Findings:
    versions: dict[str, str | None] = field(default_factory=dict)
    """None for what is not installed."""
    devices: list[dict[str, Any]] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)


def shareable(text: str) -> str:
    """A library's message, without the home folder's path, passwords in URLs, or the environment's secrets."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, f"${name}")
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (Path.home raises for a user who has none)
    if home:
        text = re.sub(rf"{re.escape(home)}(?!\w)", "~", text)
    return re.sub(r"(?<=://)[^/\s]+@", "", text)
