"""`train.compile`: torch.compile on the parts of a layer that are elementwise work around matrix products."""

import torch
from torch import nn

from tunerhub.errors import UserError, cause


def compile_blocks(model: nn.Module, device: torch.device) -> None:
    """Equal blocks share their compiled code, and none depends on how a row is packed, so little is compiled."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(2, device=device))
    except RuntimeError as error:
        raise UserError(f"train.compile is on, but torch.compile doesn't work here ({cause(error)}).") from error
    for module in model.modules():
        if type(module).__name__.endswith(("MLP", "RMSNorm")):
            module.compile(dynamic=True)
