"""Training every weight."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunerhub.errors import UserError
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource
from tunerhub.tuners.base import Tuner


class Full(Tuner):
    """Train every weight. The weights are kept and saved in fp32, whatever the precision of the computation."""

    def place(self, placement: Placement) -> Placement:
        return replace(placement, dtype=torch.float32)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        if getattr(model, "is_quantized", False):
            raise UserError("tuner.type = 'full' can't train a quantised model. Use lora, or the unquantised model.")
        return model.requires_grad_(True)

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        """With the stored buffers, such as a router's bias, a checkpoint is a whole model."""
        stored = model.state_dict()
        return super().state(model) | {name: buffer for name, buffer in model.named_buffers() if name in stored}
