"""Liger's kernels without a GPU: the real ones in Triton's interpreter, or stand-ins that behave as they do."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from torch.nn import functional


def interpret(monkeypatch):
    """The interpreter lacks libdevice's functions, and leaves a kernel's float argument a Python number."""
    import triton.language as tl
    from liger_kernel.ops import geglu, rms_norm
    from triton.runtime import interpreter

    converted = interpreter._implicit_cvt

    def with_floats(value):
        if not isinstance(value, float):
            return converted(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", with_floats)
    monkeypatch.setattr(rms_norm, "rsqrt", lambda values: 1 / tl.sqrt(values))
    monkeypatch.setattr(geglu, "tanh", lambda values: 2 / (1 + tl.exp(-2 * values)) - 1)


def _norm(hidden, weight, epsilon, offset, casting, in_place):
    return (functional.rms_norm(hidden.float(), weight.shape, eps=epsilon) * (offset + weight)).to(hidden.dtype)


def _rope(query, key, cos, sin, width, token_axis):
    """As complex numbers, of which each has a value from either half of the rotated part."""
    turn = torch.complex(cos.float(), sin.float())[:, None, : width // 2]

    def rotated(states):
        turned = torch.complex(*states[..., :width].float().chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag, states[..., width:]], -1).to(states.dtype)

    return rotated(query), rotated(key)


def gated(activation, error=1.0):
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            context.save_for_backward(gate.contiguous(), up.contiguous())
            return activation(gate) * up

        @staticmethod
        def backward(context, gradient):
            """Like Liger's, it leaves the gradients where the factors were, and autograd doesn't know."""
            factors = context.saved_tensors
            with torch.enable_grad():
                gate, up = (factor.detach().requires_grad_() for factor in factors)
                found = torch.autograd.grad(activation(gate) * up, (gate, up), gradient)
            return tuple(factor.data.copy_(own * error) for factor, own in zip(factors, found, strict=True))

    return Gated


def stand_in(monkeypatch):
    """Returns what stands for `liger_kernel.ops`."""
    package = ModuleType("liger_kernel")
    package.__spec__ = ModuleSpec("liger_kernel", None)
    operations = SimpleNamespace(
        LigerRMSNormFunction=SimpleNamespace(apply=_norm),
        LigerStridedRopeFunction=SimpleNamespace(apply=_rope),
        LigerSiLUMulFunction=gated(functional.silu),
        LigerGELUMulFunction=gated(lambda gate: functional.gelu(gate, approximate="tanh")),
    )
    monkeypatch.setitem(sys.modules, "liger_kernel", package)
    monkeypatch.setitem(sys.modules, "liger_kernel.ops", operations)
    return operations
