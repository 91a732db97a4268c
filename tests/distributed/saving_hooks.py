"""Hooks for test_checkpoints.py. On ranks, shards and the buffer are made so small that a tiny model fills many."""

import json
import os
import resource
import shutil
import signal
from collections import Counter
from contextlib import ExitStack
from unittest import mock

from safetensors.torch import save_file

import tunerhub
from tunerhub import disk, owned
from tunerhub.distributed import ranks, sharing
from tunerhub.runs import shard_writing, shards

if "RANK" in os.environ:
    shards.BUFFER_BYTES, shards.SHARD_BYTES = 12_000, 60_000


class Patching(tunerhub.Hook):
    """Its patches begin before the checkpoint is read, and end with the run."""

    def __init__(self, options):
        super().__init__(options)
        self.patches = ExitStack()

    def before(self, owner, name, first):
        own = getattr(owner, name)

        def both(*arguments):
            first(*arguments)
            return own(*arguments)

        self.patches.enter_context(mock.patch.object(owner, name, both))

    def after_train(self, run):
        self.patches.close()


class Counting(Patching):
    """Notes the bytes of shards that this rank writes, sums and reads, and the weights as the engine gathers them."""

    def __init__(self, options):
        super().__init__(options)
        self.bytes = Counter()
        self.before(shard_writing._File, "_write", lambda file, at, content: self.bytes.update(wrote=len(content)))
        self.before(shards, "_read_into", lambda values, *_: self.bytes.update(read=values.nbytes))
        self.before(sharing, "swap", lambda given, *_: self.bytes.update(sent=given.nbytes))
        self.before(owned, "checksum", self.summing)

    def summing(self, file):
        if file.suffix == ".safetensors" and "step-" in file.parent.name:
            self.bytes.update({"summed" if "partial" in file.parent.name else "verified": file.stat().st_size})

    def after_last_step(self, run):
        weights = {name: weight.detach().clone() for name, weight in run.engine.weights()}
        save_file(weights, run.work_dir / f"gathered.{ranks.rank()}")

    def after_train(self, run):
        super().after_train(run)
        (run.work_dir / f"bytes.{ranks.rank()}").write_text(json.dumps(self.bytes))


class Forking(tunerhub.Hook):
    """Copies the run as it is during step 3, with the checkpoint of step 2, for a later case to resume."""

    def after_step(self, run):
        if run.step == 3 and run.is_main:
            shutil.copytree(run.work_dir, f"{run.work_dir}-resumed")


class Failing(Patching):
    """One rank's trouble, from just before a step's checkpoint."""

    class Options(tunerhub.Hook.Options):
        rank: int
        step: int
        what: str

    def after_step(self, run):
        if (ranks.rank(), run.step) == (self.options.rank, self.options.step):
            getattr(self, self.options.what)(run)

    def nan(self, run):
        state = dict(run.engine.optimizer_state())
        moments = [piece for name, piece in state.items() if name.endswith("exp_avg_sq") and piece.span]
        moments[-1].values.view(-1)[-1] = float("nan")

    def full_disk(self, run):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        self.patches.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)

    def read_only(self, run):
        self.patches.enter_context(mock.patch.object(os, "access", lambda path, mode: not mode & os.W_OK))

    def other_disk(self, run):
        """Its writes succeed, but never reach rank 0."""

        def finish(file, own=shard_writing._File.finish):
            finished = own(file)
            for name in finished:
                next(run.work_dir.glob(f"checkpoints/.partial-*/{name}")).unlink()
            return finished

        self.patches.enter_context(mock.patch.object(shard_writing._File, "finish", finish))


class Dying(Patching):
    """One rank is killed while a step's checkpoint is saved, as it makes a call for the nth time."""

    class Options(tunerhub.Hook.Options):
        rank: int
        step: int
        call: str
        nth: int

    def after_step(self, run):
        if (ranks.rank(), run.step) != (self.options.rank, self.options.step):
            return
        calls = iter(range(self.options.nth - 1))
        owner = {"_open": shard_writing._File, "swap": sharing, "checksum": owned, "move": disk}[self.options.call]
        self.before(
            owner, self.options.call, lambda *_: next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL)
        )


class Damaging(tunerhub.Hook):
    """Changes the last byte of a shard in the checkpoint of step 2, once step 3 is made."""

    class Options(tunerhub.Hook.Options):
        shard: str

    def after_step(self, run):
        if run.step == 2:
            run.save_checkpoint(best=True)
        if run.step == 3 and run.is_main:
            file = run.work_dir / "checkpoints/step-000002" / self.options.shard
            content = file.read_bytes()
            file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
