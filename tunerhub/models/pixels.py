"""Decoding and processing images in other threads, ahead of the passes that need them."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tunerhub.data.images import Image
from tunerhub.models.processor import Processed, Processor

MOST_THREADS = 4
MOST_BYTES = 512 * 2**20
"""Of the pixels that wait, in fp32."""


class PixelLoader:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._pool = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1), "images")
        self._lock = threading.Lock()
        self._coming: dict[str, Image] = {}
        self._started: dict[str, Future[Processed]] = {}

    def expect(self, images: Iterable[Image]) -> None:
        """All that will soon be asked for, in order. What was made for any others is let go."""
        with self._lock:
            self._coming = {image.digest: image for image in images}
            for digest in self._started.keys() - self._coming.keys():
                self._started.pop(digest).cancel()
            self._start_more()

    def take(self, image: Image) -> Processed:
        with self._lock:
            self._coming.pop(image.digest, None)
            started = self._started.pop(image.digest, None)
            self._start_more()
        return started.result() if started else self.processor.process(image)

    def _start_more(self) -> None:
        held = sum(4 * self._coming[digest].pixel_values for digest in self._started)
        for digest, image in self._coming.items():
            if held >= MOST_BYTES:
                return
            if digest not in self._started:
                self._started[digest] = self._pool.submit(self.processor.process, image)
                held += 4 * image.pixel_values
