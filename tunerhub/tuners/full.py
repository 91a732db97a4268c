"""Training every weight."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tunerhub.errors import UserError
from tunerhub.models import parts
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource
from tunerhub.tuners.base import Tuner, VisionOptions


class Full(Tuner):
    """Train the whole language model. Its weights are kept and saved in fp32, unless the optimizer is adamw_bf16."""

    class Options(VisionOptions):
        pass

    options: Options

    def place(self, placement: Placement) -> Placement:
        return replace(placement, dtype=torch.float32, trains_base=True)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        if getattr(model, "is_quantized", False):
            raise UserError("a quantised model's own weights can't train. Use lora, or the unquantised model.")
        model.requires_grad_(False)
        for module in parts.language_model(model) | self.options.vision_modules(model):
            # Marian's and Pegasus's positions are fixed tables that only look like weights.
            if "Sinusoidal" not in type(module).__name__:
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad = True
        return model

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        """With a frozen vision tower and the stored buffers, such as a router's bias, a checkpoint is a whole model."""
        stored = model.state_dict()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
        return dict(model.named_parameters()) | buffers
