"""bitsandbytes' optimizers, apart from the others because the library takes seconds to import."""

import bitsandbytes
import torch
from torch import nn

from tunerhub.optim.optimizers import AdamOptions, Optimizer


class AdamW8bit(Optimizer):
    """AdamW with its state in 8 bits."""

    state_bytes = 2

    class Options(AdamOptions):
        pass

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return bitsandbytes.optim.AdamW8bit(parameters, **self.options.model_dump())


class PagedAdamW8bit(AdamW8bit):
    """AdamW with its state in 8 bits, which moves to the host's memory when a GPU runs short."""

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return bitsandbytes.optim.PagedAdamW8bit(parameters, **self.options.model_dump())
