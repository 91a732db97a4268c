"""Optimizers, with torch's own option names and defaults, except for `lr` and `weight_decay`."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import nn

from tunerhub.component import Component, Mark

Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Component):
    """Builds a torch optimizer. Its state is saved by parameter name."""

    kind = "optimizers"
    takes_adam_rates: ClassVar[bool] = True
    elementwise: ClassVar[bool] = False
    """True promises that each weight's update depends on that weight alone, so that ZeRO may cut tensors anywhere."""
    state_bytes: ClassVar[int] = 0
    """The least that its state takes for each weight, for planning memory."""
    updates_bf16: ClassVar[bool] = False
    """True promises to keep updates that are smaller than a bf16 weight's last digit, so that it need not be fp32."""

    class Options(Component.Options):
        lr: Annotated[Literal["auto"] | PositiveFloat, Mark.IN_BUNDLE] = "auto"
        """The peak learning rate. auto suits the tuner and the trainer, and is a number by the time of `build`."""
        weight_decay: Annotated[NonNegativeFloat, Mark.IN_BUNDLE] = 0.0
        """Applies to every trainable weight, unless train.decay_norms_and_biases is false."""

    options: Options

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        raise NotImplementedError


class AdamOptions(Optimizer.Options):
    betas: Annotated[tuple[Beta, Beta], Mark.IN_BUNDLE] = (0.9, 0.999)
    """The decay rates of the averages of the gradient and of its square."""
    eps: Annotated[PositiveFloat, Mark.IN_BUNDLE] = 1e-8
    """Added to the denominator."""


class AdamW(Optimizer):
    """torch.optim.AdamW."""

    elementwise = True
    state_bytes = 8

    class Options(AdamOptions):
        amsgrad: Annotated[bool, Mark.IN_BUNDLE] = False
        """Use the AMSGrad variant."""
        foreach: bool | None = None
        """Update many tensors in one call; null lets torch choose."""
        fused: bool | None = None
        """Use the fused kernel; null does on CUDA."""

        @model_validator(mode="after")
        def _one_implementation(self) -> Self:
            if self.fused and self.foreach:
                raise ValueError("fused and foreach can't both be true.")
            return self

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        options = self.options.model_dump()
        if options["fused"] is None and options["foreach"] is None and all(weight.is_cuda for weight in parameters):
            options["fused"] = True
        return torch.optim.AdamW(parameters, **options)


class Sgd(Optimizer):
    """torch.optim.SGD."""

    takes_adam_rates = False
    elementwise = True

    class Options(Optimizer.Options):
        momentum: Annotated[NonNegativeFloat, Mark.IN_BUNDLE] = 0.0
        """The momentum factor."""
        dampening: Annotated[NonNegativeFloat, Mark.IN_BUNDLE] = 0.0
        """Dampening for the momentum."""
        nesterov: Annotated[bool, Mark.IN_BUNDLE] = False
        """Use Nesterov momentum."""

        @model_validator(mode="after")
        def _nesterov_needs_momentum(self) -> Self:
            if self.nesterov and (not self.momentum or self.dampening):
                raise ValueError("nesterov needs a momentum and no dampening.")
            return self

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, **self.options.model_dump())


class Adafactor(Optimizer):
    """torch.optim.Adafactor. Its rate is relative to the size of the weights."""

    takes_adam_rates = False

    class Options(Optimizer.Options):
        beta2_decay: Annotated[float, Field(le=0), Mark.IN_BUNDLE] = -0.8
        """How fast the average of the squared gradient lengthens."""
        eps: tuple[NonNegativeFloat | None, NonNegativeFloat] = (None, 1e-3)
        """The term added to the denominator, and the least size assumed of the weights."""
        d: Annotated[float, Field(ge=1), Mark.IN_BUNDLE] = 1.0
        """The threshold at which an update is clipped."""

    def build(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adafactor(parameters, **self.options.model_dump())
