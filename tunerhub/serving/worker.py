"""The one thread that runs the models, and the jobs that it does for the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tunerhub import console
from tunerhub.errors import cause
from tunerhub.generation.reading import Part
from tunerhub.generation.samples import Sample
from tunerhub.serving import failures
from tunerhub.serving.choices import Choice
from tunerhub.serving.failures import ApiError
from tunerhub.serving.models import Served
from tunerhub.serving.orders import Order

MOST_SAMPLES = 1024


class Progress(NamedTuple):
    choice: int
    parts: list[Part]
    finish_reason: str | None


class Job:
    """An order under way. It is made and read in the event loop."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Progress | ApiError] = asyncio.Queue()
        for number, choice in enumerate(order.choices):
            choice.sample.listener = partial(self._listen, number, choice)

    async def progress(self) -> AsyncIterator[Progress]:
        """Until all of its choices have finished."""
        left = len(self.order.choices)
        while left:
            event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            if event.finish_reason:
                left -= 1
            yield event

    def abort(self, error: ApiError) -> None:
        """Any thread may call it."""
        self._send(error)
        for choice in self.order.choices:
            choice.sample.cancel()

    def _listen(self, number: int, choice: Choice, sample: Sample) -> None:
        if sample.error:
            self.abort(ApiError(sample.error, status=500))
            return
        try:
            parts = choice.read_on()
        except Exception as error:  # Left to rise, it would fail the other requests of the step.
            console.warn(f"an answer of {self.order.model.name} could not be read ({cause(error)}).")
            self.abort(ApiError(f"the answer could not be read ({cause(error)}).", status=500))
            return
        if parts or choice.finish_reason:
            self._send(Progress(number, parts, choice.finish_reason))

    def _send(self, event: Progress | ApiError) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class _Lane:
    """A model, and the samples that the event loop has left for its sampler."""

    def __init__(self, model: Served) -> None:
        self.model = model
        self.arrived: deque[Sample] = deque()

    def step(self) -> None:
        while self.arrived:
            self.model.sampler.add(self.arrived.popleft())  # Its prompt has passed the sampler's check.
        try:
            self.model.sampler.step()
        except Exception as error:
            console.warn(f"a step of {self.model.name} failed ({cause(error)}).")


class Worker:
    def __init__(self, models: Sequence[Served]) -> None:
        self._lanes = {model: _Lane(model) for model in models}
        self._jobs: set[Job] = set()
        self._woken = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="tunerhub-sampler", daemon=True)
        self._thread.start()

    @property
    def unfinished(self) -> int:
        return sum(not choice.sample.end for job in list(self._jobs) for choice in job.order.choices)

    def submit(self, order: Order) -> Job:
        if self._is_stopping:
            raise failures.stopping()
        if self.unfinished + len(order.choices) > MOST_SAMPLES:
            raise failures.busy()
        job = Job(order)
        self._jobs.add(job)
        self._lanes[order.model].arrived.extend(choice.sample for choice in order.choices)
        self._woken.set()
        return job

    def drop(self, job: Job) -> None:
        """Its client has had the answer, or has gone."""
        self._jobs.discard(job)
        job.abort(ApiError("the client has gone.", status=499))

    def stop(self) -> None:
        """Fails all jobs, and waits for the pass that is under way."""
        self._is_stopping = True
        for job in list(self._jobs):
            job.abort(failures.stopping())
        self._woken.set()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._is_stopping:
                return
            busy = [lane for lane in self._lanes.values() if lane.arrived or lane.model.sampler.is_busy]
            for lane in busy:
                lane.step()
            if not busy:
                self._woken.wait()
