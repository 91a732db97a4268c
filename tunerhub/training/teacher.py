"""A second model that only scores. Every rank holds all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunerhub.data.examples import Example
from tunerhub.models import embeddings
from tunerhub.models.placement import is_out_of_memory
from tunerhub.training.executor import Executor


class LoadedTeacher:
    def __init__(self, executor: Executor, tokens: int) -> None:
        self.executor, self.tokens, self.rows = executor, tokens, embeddings.size(executor.model)

    def states(self, examples: Sequence[Example]) -> dict[Example, Tensor]:
        planner = self.executor.planner
        while True:
            try:
                return self.executor.states(examples)
            except RuntimeError as error:  # Its passes were planned before the student's optimizer took its memory.
                if not is_out_of_memory(error) or planner.budget.most == 1:
                    raise
            planner.budget = planner.budget.halved()

    @torch.no_grad()
    def logits(self, states: Tensor) -> Tensor:
        engine, head = self.executor.engine, self.executor.scorer.path.head
        if head is None:  # The model has computed them itself.
            return states.float()
        return engine.call(lambda: head.logits(states.to(next(head.layer.parameters()).device)))
