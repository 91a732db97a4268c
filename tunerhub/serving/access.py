"""Where the server listens, and who may use it."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from tunerhub.errors import UserError
from tunerhub.serving.failures import ApiError

KEY = "TUNERHUB_API_KEY"


@dataclass(frozen=True)
class Access:
    host: str
    key: str | None

    @classmethod
    def on(cls, host: str) -> "Access":
        key = os.environ.get(KEY) or None
        if key and not re.fullmatch("[!-~]+", key):
            raise UserError(f"{KEY} may hold only ASCII letters, digits and punctuation, since it goes in a header.")
        return cls(host, key)

    def listen(self, port: int) -> socket.socket:
        """From here on the port is ours, and a client that comes while the weights load waits for them."""
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise UserError(f"--host {self.host!r} is not an address or a known name ({error}).") from error
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (self.key or _is_loopback(str(address[0]))):
            raise UserError(f"--host {self.host} lets other machines use the models. Set {KEY} to a secret first.")
        try:
            listener = socket.create_server(address, family=family, backlog=2048)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise UserError(f"can't listen on {self.host}, port {port}: {reason}. Change --port or --host.") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a token would wait for the next.
        return listener

    def url(self, listener: socket.socket) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{listener.getsockname()[1]}"

    def check(self, headers: Mapping[str, str]) -> None:
        if self.key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self.key.encode()):
                raise ApiError(f"send the server's {KEY} as the bearer token.", status=401, code="invalid_api_key")
            return
        # Any page in the user's browser can send requests to the loopback. The browser then names the page's origin,
        # or, if the page's own name has been pointed at the loopback, that name as the host.
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        is_local = name in ("localhost", self.host.lower()) or _is_loopback(name)
        if not is_local or headers.get("origin", f"http://{host}") != f"http://{host}":
            raise ApiError(
                f"without {KEY}, the server answers no other host name and no other site's page.", status=403
            )


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
