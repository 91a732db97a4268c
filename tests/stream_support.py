"""For streamed runs: corpora whose rows can be told apart, and their updates without a model."""

import io
from collections import Counter
from pathlib import Path

from support import chat, write_rows

from tunerhub.build.facts import Objects
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.build.run import plan_run
from tunerhub.config.layers import from_python

STREAMED = {"dataset.streaming": True, "train.max_steps": 4, "train.batch_size": 4}


def numbered(count, start=0):
    return [chat(f"sum {number}", f"answer {number}") for number in range(start, start + count)]


def shards(folder, files, rows):
    Path(folder).mkdir()
    for number in range(files):
        write_rows(f"{folder}/{number:02}.jsonl", numbered(rows, number * rows))
    return folder


def planned(model, data, *settings):
    nodes = {"model.name": model, "dataset.train": data} | STREAMED
    for more in settings:
        nodes |= more
    return plan_run(configure(peek([from_python("cfg", nodes)]), Objects()), resume=False)


def served(feed, steps, position=None):
    """Each step's rows, with the position after them."""
    for step in steps:
        rows, position = feed.update(step, position)
        yield rows, position


def places(updates):
    return [str(rows.place(index)) for rows, _ in updates for index in range(len(rows))]


class Disk:
    """Counts the bytes that are read from the files of a folder, and fails the reads that it is told to."""

    def __init__(self, monkeypatch, folder):
        self.read, self.fails = Counter(), lambda: False
        disk, folder, usual = self, Path(folder).absolute(), io.open

        class Watched(io.FileIO):
            def readinto(self, buffer):
                if disk.fails():
                    raise OSError(5, "Input/output error")
                size = super().readinto(buffer)
                disk.read[Path(self.name).name] += size
                return size

            read, readall = io.RawIOBase.read, io.RawIOBase.readall

        def opened(file, mode="r", *arguments, **options):
            is_watched = mode == "rb" and isinstance(file, str | Path) and Path(file).absolute().parent == folder
            return io.BufferedReader(Watched(file)) if is_watched else usual(file, mode, *arguments, **options)

        monkeypatch.setattr(io, "open", opened)
