"""Hear of it when a run finishes, is stopped or fails.

export TUNERHUB_WEBHOOK_URL=https://...
tunerhub train ... --cfg train.hooks.notice.type=hooks/webhook.py:Webhook
"""

import json
import os
import urllib.error
import urllib.request
from typing import Any

from pydantic import PositiveFloat, SecretStr

import tunerhub

VARIABLE = "TUNERHUB_WEBHOOK_URL"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> None:
        """urllib would follow with a GET and no body, and the lost notice would look delivered."""


class Webhook(tunerhub.Hook):
    """POST a JSON notice when the run ends, however it does. Its `text` is a line for people."""

    class Options(tunerhub.Hook.Options):
        url: SecretStr | None = None
        """Where to send it; null is $TUNERHUB_WEBHOOK_URL. It is a secret, so the saved config leaves it out."""
        timeout: PositiveFloat = 10.0
        """Seconds to wait for the server."""

    options: Options

    def _url(self) -> str:
        return (self.options.url.get_secret_value() if self.options.url else os.environ.get(VARIABLE, "")).strip()

    def _is_usable(self) -> bool:
        return self._url().lower().startswith(("http://", "https://"))

    def before_train(self, run: tunerhub.Run) -> None:
        # Not an error, since a run that resumes from its saved config has lost the URL and must still go on.
        if run.is_main and not self._is_usable():
            tunerhub.warn(f"the webhook has no http or https URL, and will send nothing. Set its url or {VARIABLE}.")

    def after_train(self, run: tunerhub.Run) -> None:
        if not (run.is_main and self._is_usable()):
            return
        try:
            body = json.dumps(self._notice(run)).encode()
            request = urllib.request.Request(self._url(), body, {"Content-Type": "application/json"})
            urllib.request.build_opener(_NoRedirects).open(request, timeout=self.options.timeout).close()
        except Exception as error:
            tunerhub.warn(f"the webhook's notice was not delivered ({_without_url(error)}).")

    def _notice(self, run: tunerhub.Run) -> dict[str, object]:
        text = f"tunerhub: {run.work_dir} {run.status} at step {run.step} of {run.total_steps}"
        error = None
        if run.status == "failed":
            error = f"{type(run.error).__name__}: {run.error}".replace(self._url(), "(hidden)")[:1000]
        return {
            "text": f"{text}. {error}" if error else f"{text}.",
            "status": run.status,
            "work_dir": str(run.work_dir),
            "step": run.step,
            "total_steps": run.total_steps,
            "loss": run.update.loss if run.update else None,
            "error": error,
        }


def _without_url(error: Exception) -> str:
    """An exception's own text may quote the URL."""
    if isinstance(error, urllib.error.HTTPError):
        return f"HTTP status {error.code}"
    reason = getattr(error, "reason", None)
    return type(reason if isinstance(reason, Exception) else error).__name__
