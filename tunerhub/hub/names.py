"""The hubs' names, and the prefix by which one model or data set picks its own."""

import re

from tunerhub.errors import UserError, suggest

HUGGING_FACE = "huggingface"
MODELSCOPE = "modelscope"

_PREFIXED = re.compile(r"(\w{2,})://(.*)", re.DOTALL)  # One letter is a drive.


def split_prefix(name: str, subject: str) -> tuple[str | None, str]:
    """The hub that a name such as modelscope://owner/name picks, if any, and the rest of the name."""
    match = _PREFIXED.fullmatch(name)
    if not match:
        return None, name
    if match[1] not in (HUGGING_FACE, MODELSCOPE):
        hint = suggest(f"{match[1]}://", [f"{HUGGING_FACE}://", f"{MODELSCOPE}://"])
        raise UserError(f"{subject} starts with {match[1]}://, which names no hub. {hint}")
    return match[1], match[2]
