"""Saying in one line why a hub's client failed. Each lets through the errors of its HTTP library, and of Xet's."""

import os
import traceback

from tunerhub.errors import cause

_PROXY_VARIABLES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
# httpx, httpx2 and requests each have classes of these names, and the clients' releases differ in which they use.
_NO_CONNECTION = {"ProxyError", "ConnectError", "ConnectTimeout"}


def explained(error: BaseException) -> str:
    """The error's cause, and the way out if a proxy or Xet is behind it."""
    # Only the variable's name is shown, since its value may hold a password.
    proxy = next(filter(os.getenv, _PROXY_VARIABLES), None)
    for failure in _chain(error):
        if any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(failure.__traceback__)):
            return f"Xet's transfer failed with {cause(failure)}; HF_HUB_DISABLE_XET=1 downloads without Xet"
        if proxy and type(failure).__name__ in _NO_CONNECTION:
            return f"{cause(failure)}; check the proxy that {proxy} names"
    return cause(error)


def _chain(error: BaseException | None) -> list[BaseException]:
    """The error and those that led to it, since transformers' own may say only that a file is missing."""
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
