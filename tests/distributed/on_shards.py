"""Hooks and tuners for test_fsdp.py, whose cases on_ranks.py runs."""

import gc
import json
import os
import re
from pathlib import Path

import torch

import tunerhub
from tunerhub import registry
from tunerhub.engines.footprint import footprint
from tunerhub.runs import shards


class Watching(tunerhub.Hook):
    """Notes how far the resident memory rose, files' mapped pages included, while loading and while writing model/."""

    def __init__(self, options):
        super().__init__(options)
        self.rises = {}
        self.start()

    def before_train(self, run):
        self.rises["loading"] = self.resident("VmHWM") - self.before
        held = footprint(run.model, run.settings.train.optimizer.build(), run.engine.sharding, run.engine.dtype)
        self.rises["planned"] = held.total - held.to_come
        self.rises["planned_peak"] = held.total

    def after_step(self, run):
        self.rises["training"] = self.resident("VmHWM") - self.before

    def after_last_step(self, run):
        self.usual, shards.SHARD_BYTES = shards.SHARD_BYTES, 1 << 20  # A gigabyte is more than this whole model.
        self.start()

    def after_train(self, run):
        self.rises["writing"] = self.resident("VmHWM") - self.before
        shards.SHARD_BYTES = self.usual
        (run.work_dir / f"rises.{os.environ['RANK']}").write_text(json.dumps(self.rises))

    def start(self):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        self.before = self.resident("VmRSS")

    def resident(self, key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Holding(tunerhub.Hook):
    """Notes which rows of the first layer's queries this rank holds."""

    def after_last_step(self, run):
        piece = run.engine.piece(run.model.model.layers[0].self_attn.q_proj.weight)
        held = [piece.start, piece.values.numel(), float(piece.values.double().sum())]
        (run.work_dir / f"held.{os.environ['RANK']}").write_text(json.dumps(held))


class OnTwoNodes(tunerhub.Hook):
    """Hooks are made before the engine, which then finds the first so many ranks on one node."""

    class Options(tunerhub.Hook.Options):
        first: int = 2

    def __init__(self, options):
        super().__init__(options)
        os.environ["GROUP_RANK"] = str(int(int(os.environ["RANK"]) >= options.first))


class Picky(registry.resolve("tuners", "full")):
    """The last layer's MLP runs only where 4 divides the length, so ranks use different weights."""

    def apply(self, model, token_ids, source):
        mlp = model.model.layers[-1].mlp
        mlp.forward = lambda hidden, whole=mlp.forward: hidden if hidden.shape[1] % 4 else whole(hidden)
        return super().apply(model, token_ids, source)


class WithScalar(registry.resolve("tuners", "full")):
    class Options(registry.resolve("tuners", "full").Options):
        trains: bool = False

    def apply(self, model, token_ids, source):
        tuned = super().apply(model, token_ids, source)
        mlp = model.model.layers[0].mlp
        mlp.scale = torch.nn.Parameter(torch.tensor(0.5), self.options.trains)
        mlp.register_forward_hook(lambda module, inputs, output: output * module.scale)
        return tuned
