"""A request that fails, as OpenAI's clients expect to be told."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def busy() -> ApiError:
    return ApiError("the server's queue is full. Try again later.", status=429, code="queue_full")


def stopping() -> ApiError:
    return ApiError("the server is shutting down.", status=503)
