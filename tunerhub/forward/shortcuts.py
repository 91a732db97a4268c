"""What a path can leave out or fuse. Each is taken only if the model as loaded gives the same with it as without."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunerhub import console
from tunerhub.data import packing
from tunerhub.data.examples import IGNORE, Example
from tunerhub.distributed import ranks
from tunerhub.errors import some
from tunerhub.forward import last_layer, liger, probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.models import parts


def add_to(
    path: ForwardPath, model: Any, data: Iterable[Example], dtype: torch.dtype, longest: int, with_liger: bool
) -> ForwardPath:
    """`path` has passed the probe. This runs inside `Engine.call`, and all ranks come to the same verdicts."""
    kernels = liger.kernels_for(model) if with_liger else []
    trial = _Trial(probe.Probe(model, data, dtype, longest), path, with_gradient=bool(kernels))
    with _or_without("the faster linear layers"):
        path = trial.passed(replace(path, saves_memory=True))
    last = last_layer.find(model) if path.packed and not path.mixing else None
    if last:
        with _or_without("a last layer that runs at the targets alone"):
            trial.check_outputs(replace(path, last_layer=replace(last, filler=torch.nan)))
            path = replace(path, last_layer=last)
    for kernel in kernels:
        with _or_without(f"Liger's {kernel.name}"):
            fused = trial.passed(replace(path, kernels=(*path.kernels, kernel)))
            if not all(ranks.gather(kernel.is_used)):
                raise Unsupported(kernel.why_unused)
            path = fused
    if path.kernels:
        console.note(f"Liger's kernels compute the {some(kernel.name for kernel in path.kernels)}.")
    return path


def _or_without(shortcut: str) -> AbstractContextManager[None]:
    return probe.failing_to(lambda reason: console.note(f"doing without {shortcut} in this model: {reason}."))


class _Trial:
    """One short example with few targets, and what the path without shortcuts makes of it."""

    def __init__(self, proved: probe.Probe, path: ForwardPath, with_gradient: bool) -> None:
        self._model, self._tolerance, self._with_gradient = proved.model, proved.tolerance, with_gradient
        whole = proved.examples[1]
        places = np.arange(len(whole.input_ids))
        example = Example(whole.input_ids, np.where(places % 3 == 2, whole.input_ids, IGNORE))
        self._batch = packing.tree([example]) if path.packed else packing.rectangle([whole])
        self._expected = self._outputs_and_gradient(path)

    def passed(self, path: ForwardPath) -> ForwardPath:
        for name, actual in self._outputs_and_gradient(path).items():
            self._compare(name, actual)
        return path

    @torch.no_grad()
    def check_outputs(self, path: ForwardPath) -> None:
        scorer = Scorer(self._model, path)
        with scorer.mode(training=False):
            self._compare("outputs", self._outputs(scorer))

    def _compare(self, name: str, actual: Tensor) -> None:
        expected = self._expected[name]
        # A classifier's few outputs are often near zero by chance.
        gap = float((actual - expected).norm() / expected.norm().clamp_min(1))
        for found in ranks.gather(gap if expected.isfinite().all() else 0.0):
            if np.isnan(found):
                raise Unsupported(f"its {name} are then not numbers")
            if found > self._tolerance:
                raise Unsupported(f"its {name} then differ by {found:.2g} of their size")

    def _outputs_and_gradient(self, path: ForwardPath) -> dict[str, Tensor]:
        scorer = Scorer(self._model, path)
        with torch.set_grad_enabled(self._with_gradient), scorer.mode(training=False):
            if not self._with_gradient:
                return {"outputs": self._outputs(scorer)}
            with probe.embeddings_as_leaves(self._model) as embedded:
                outputs = self._outputs(scorer)
            direction = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs.device)
            [gradient] = torch.autograd.grad(outputs, embedded[0], direction)
        return {"outputs": outputs.detach(), "gradients": gradient.float()}

    def _outputs(self, scorer: Scorer) -> Tensor:
        pools_itself = parts.classifies(self._model.config) and not scorer.path.head
        return (scorer.call(self._batch).logits if pools_itself else scorer.states_before_targets(self._batch)).float()
