"""The routes, on Starlette."""

import asyncio
import base64
import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tunerhub.errors import brief, cause
from tunerhub.serving import failures, models, orders
from tunerhub.serving.access import Access
from tunerhub.serving.failures import ApiError
from tunerhub.serving.models import Served
from tunerhub.serving.orders import Order
from tunerhub.serving.requests import Asked, ChatRequest, TextRequest
from tunerhub.serving.responses import ChatResponse, TextResponse
from tunerhub.serving.worker import Job, Worker

MOST_BYTES = 4 * 2**20
MOST_BYTES_WITH_IMAGES = 32 * 2**20
MOST_UNREAD = 256


class Api:
    """An ASGI application."""

    def __init__(self, served: Sequence[Served], worker: Worker, access: Access) -> None:
        self._served, self._worker, self._access = served, worker, access
        self._created = int(time.time())
        # One thread, since preprocessors keep state, and so that reading requests can't take all cores from the models.
        self._reader = ThreadPoolExecutor(1, "tunerhub-reader")
        self._unread = 0
        self._watchers: set[asyncio.Task[None]] = set()
        chat = partial(self._complete, ChatRequest, orders.chat_order, ChatResponse)
        text = partial(self._complete, TextRequest, orders.text_order, TextResponse)
        routes = [
            Route("/", lambda request: _page(200)),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", text, methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _on_error)
        self._routed = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._access.check(Headers(scope=scope))
        except ApiError as error:
            # A browser can't send the key for a page. So the refusal is the page, which is static and asks for it.
            is_page = error.status == 401 and scope["path"] == "/"
            response = _page(401) if is_page else _json(error.body(), error.status)
            if error.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            await response(scope, receive, send)
        else:
            await self._routed(scope, receive, send)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    async def _models(self, request: Request) -> Response:
        return _json({"object": "list", "data": list(map(self._described, self._served))})

    async def _model(self, request: Request) -> Response:
        return _json(self._described(models.find(self._served, request.path_params["name"])))

    def _described(self, model: Served) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": self._created, "owned_by": "tunerhub"}

    async def _complete(
        self, kind: type[Asked], order: Callable[[Served, Any], Order], shape: type[TextResponse], request: Request
    ) -> Response:
        sees = kind is ChatRequest and any(model.preprocessor.processor for model in self._served)
        body = await _body(request, MOST_BYTES_WITH_IMAGES if sees else MOST_BYTES)

        def read() -> tuple[Asked, Order]:
            asked = kind.read(body)
            return asked, order(models.find(self._served, asked.model), asked)

        if self._unread >= MOST_UNREAD:
            raise failures.busy()
        self._unread += 1
        try:
            asked, ordered = await asyncio.get_running_loop().run_in_executor(self._reader, read)
        finally:
            self._unread -= 1
        job = self._worker.submit(ordered)
        watcher = asyncio.create_task(self._drop_at_the_end(job, request))
        self._watchers.add(watcher)  # The loop holds its tasks only weakly.
        watcher.add_done_callback(self._watchers.discard)
        if not asked.stream:
            return _json(await shape(job).whole())
        events = shape(job).events(bool(asked.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-store"})

    async def _drop_at_the_end(self, job: Job, request: Request) -> None:
        """ASGI reports a disconnect when the client goes, and also once the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._worker.drop(job)


async def _body(request: Request, most: int) -> bytes:
    too_large = ApiError(f"the body is over the limit of {most:,} bytes.", status=413)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise too_large
    return bytes(body)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        message = f"{request.method} {brief(request.scope['path'])} is not served. There are {served}."
        error = ApiError(message, status=error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError(f"the request failed ({cause(error)}).", status=500)
    return _json(error.body(), error.status)


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since an error may quote text that has no UTF-8."""
    return Response(json.dumps(value), status, media_type="application/json")


def _page(status: int) -> Response:
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
        "form-action 'none'",
    ]
    for tag, inside in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        policy.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(inside.encode()).digest()).decode()}'")
    return HTMLResponse(page, status, {"Content-Security-Policy": "; ".join(policy)})
