"""For `plan`: what a trainer's teacher takes. Every rank holds all of it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from tunerhub.build import sketch
from tunerhub.build.saved_model import SavedModel
from tunerhub.config.schema import TrainOptions
from tunerhub.data.examples import Example
from tunerhub.data.store import Examples
from tunerhub.engines.footprint import stored_bytes
from tunerhub.forward import needs
from tunerhub.forward.divergence import Divergence
from tunerhub.models import embeddings
from tunerhub.training import executor, memory
from tunerhub.training.passes import PassPlanner

# Both models' logits and log-probabilities in fp32, the divergence's terms, and their gradients.
_BYTES_A_LOGIT = 8 * 4


class TeacherSketch:
    def __init__(
        self, saved: SavedModel, device: torch.device, options: TrainOptions, data: Sequence[Examples]
    ) -> None:
        """`options` and `data` are the student's, at their largest."""
        self._options, self._device, self._lengths = options, device, memory.Lengths.of(*data)
        dtype = saved.precision_on(device)
        model = saved.sketch(device)
        self.weights = sum(stored_bytes(model))
        longest = max(examples.longest for examples in data)
        path = sketch.likely_path(model, options.packing, longest, memory.largest_budget(options, device.type).most)
        self._path = replace(path, saves_memory=executor.may_save_memory(options, saved.engine.sharding))
        self._needs = needs.estimate(model, self._path, dtype, device, longest)
        width = model.get_output_embeddings().weight.shape[1] if path.head else embeddings.size(model)
        self._state_bytes = width * dtype.itemsize
        """What it hands over for each target. An update's are kept on the host."""

    def peak(self, shares: Sequence[Sequence[Example]], free: int, students: int) -> int:
        """Of an update, given that of the student's passes. The teacher's own end before those begin."""
        passes = memory.plan_to_score(self._options, self._needs, free, self._lengths, self._device.type)
        planner = PassPlanner(self._path, passes.budget, math.inf, router_loss=False)
        tokens = max(batch.size for share in shares for batch in planner.simple(share).batches)
        peak = max(students, self._needs.without_gradients(tokens) + tokens * self._state_bytes)
        targets = max(sum(example.targets for example in share) for share in shares)
        return peak + targets * self._state_bytes if self._device.type == "cpu" else peak

    def beside(self, student: needs.Needs, vocabulary: int) -> needs.Needs:
        """What a pass of the student takes when it reads a divergence."""
        return replace(
            student,
            scoring=student.scoring + needs.Cost(per_token=self._state_bytes),
            logits=needs.Cost(per_token=vocabulary * _BYTES_A_LOGIT),
            chunk=student.chunk * Divergence.chunk_share,
        )
