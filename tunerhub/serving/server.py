"""Running the API on uvicorn."""

import socket
from collections.abc import Sequence

import uvicorn

from tunerhub.serving.access import Access
from tunerhub.serving.models import Served
from tunerhub.serving.web import Api
from tunerhub.serving.worker import Worker

_GRACE_SECONDS = 3


class Server(uvicorn.Server):
    def __init__(self, served: Sequence[Served], access: Access) -> None:
        self.worker = Worker(served)
        self._api = Api(served, self.worker, access)
        config = uvicorn.Config(
            self._api,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Until `should_exit` is set, or a signal comes, which uvicorn raises again once it has shut down."""
        try:
            super().run(sockets)
        finally:
            self.worker.stop()
            self._api.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.stop()  # First, or uvicorn would wait for the answers to end.
        await super().shutdown(sockets)
