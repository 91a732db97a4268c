"""A hook for runs under ZeRO-3."""

import json
import weakref
from pathlib import Path

import tunerhub


class CountingWhole(tunerhub.Hook):
    """Notes how many of the stacks that a forward pass gathered are still in memory at its end."""

    def before_train(self, run):
        self.gathered, self.counts = [], []
        for name, module in run.model.named_modules():
            if type(module).__name__.endswith("Experts"):
                module.register_forward_hook(self.note)
            elif name.endswith("model.norm"):
                module.register_forward_hook(self.count)

    def note(self, experts, *_):
        self.gathered += [weakref.ref(weight.untyped_storage()) for weight in experts.parameters()]

    def count(self, *_):
        self.counts.append((len(self.gathered), sum(storage() is not None for storage in self.gathered)))
        self.gathered = []

    def after_last_step(self, run):
        counts = [{"gathered": gathered, "kept": kept} for gathered, kept in set(self.counts)]
        Path(run.work_dir, "whole.json").write_text(json.dumps(counts))
