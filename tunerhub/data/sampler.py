"""Which examples make up each update. That depends on the seed and the step, and on nothing else."""

import math

import numpy as np
from numpy.typing import NDArray

from tunerhub import console
from tunerhub.config.schema import TrainOptions
from tunerhub.data.packs import Packs
from tunerhub.data.shuffling import permutation
from tunerhub.errors import UserError


def streamed_steps(options: TrainOptions) -> tuple[int, int]:
    """The steps of a streamed run, and of what counts as its epoch."""
    if not options.max_steps:
        raise UserError("dataset.streaming needs train.max_steps, since the size of a streamed corpus is not known.")
    return options.max_steps, options.steps_per_epoch or options.max_steps


class Sampler:
    def __init__(self, options: TrainOptions, size: int, repeats: int = 1, packs: Packs | None = None) -> None:
        """Each batch makes `repeats` updates in a row. With `packs`, it is those that are shuffled and counted."""
        self.size, self.batch_size, self.seed, self.shuffle = size, options.batch_size, options.seed, options.shuffle
        self.repeats, self.packs = repeats, packs
        count, what = (size, "examples") if packs is None else (len(packs), "packs")
        if options.drop_last and count < self.batch_size:
            console.note(f"train.drop_last would drop all {count} {what}, so they make one smaller update.")
        batches = max(1, count // self.batch_size) if options.drop_last else math.ceil(count / self.batch_size)
        if options.steps_per_epoch:
            batches = min(batches, math.ceil(options.steps_per_epoch / repeats))
        self.steps_per_epoch = batches * repeats
        # In floats, as in transformers' Trainer, where 1.1 epochs of 50 steps are 56.
        self.total_steps = options.max_steps or math.ceil(options.max_epochs * self.steps_per_epoch)
        self._epoch = -1
        self._order = np.arange(count)

    def update(self, step: int) -> NDArray[np.int64]:
        """The indices for a step, counted from 1. An epoch's last update takes what is left."""
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        if self.shuffle and epoch != self._epoch:
            self._order = permutation(len(self._order), [self.seed, epoch])
            self._epoch = epoch
        start = within // self.repeats * self.batch_size
        batch = self._order[start : start + self.batch_size]
        return batch if self.packs is None else self.packs.examples_in(batch)

    def used_in(self, steps: range) -> NDArray[np.bool_]:
        """For each example, whether any of these steps takes it."""
        used = np.zeros(self.size, bool)
        for step in steps:
            used[self.update(step)] = True
            if step % self.steps_per_epoch == 0 and used.all():
                break
        return used
