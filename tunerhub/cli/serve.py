"""`tunerhub serve`. What can be refused without a model is refused before torch is imported."""

import importlib
import socket
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace

from tunerhub import console
from tunerhub.errors import UserError, cause
from tunerhub.serving.access import Access


def serve(arguments: Namespace) -> None:
    for module in ("starlette.applications", "uvicorn"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"serve needs the extra `serve` ({cause(error)}). Install it with `pip install starlette uvicorn`, "
                "or in a clone with `pip install '.[serve]'`."
            ) from error
    access = Access.on(arguments.host)
    with access.listen(arguments.port) as listener, redirect_stdout(sys.stderr):  # A plugin may print.
        _run(arguments, access, listener)


def _run(arguments: Namespace, access: Access, listener: socket.socket) -> None:
    from tunerhub.cli.flags import given_layers
    from tunerhub.models.quiet import quiet_libraries
    from tunerhub.serving.models import open_models
    from tunerhub.serving.server import Server

    given = given_layers(arguments, {"model.base": arguments.base})
    typed = {"max_tokens": arguments.max_new_tokens, "temperature": arguments.temperature, "top_p": arguments.top_p}
    defaults = {name: value for name, value in typed.items() if value is not None}
    with quiet_libraries():
        served = [replace(model, defaults=defaults) for model in open_models(arguments.models, given, arguments.names)]
        url = access.url(listener)
        console.say(f"serving {', '.join(model.name for model in served)}")
        console.say(f"the API is at {url}/v1, and a page to try them at {url}/. Ctrl-C stops the server.")
        Server(served, access).run([listener])
