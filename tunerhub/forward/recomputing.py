"""Gradient checkpointing, turned on and off between passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from tunerhub.forward import last_layer, unfolding
from tunerhub.libraries.transformers import disable_checkpointing, enable_checkpointing


def turn_on(model: Any) -> None:
    # torch repeats a layer's random numbers on CUDA and the CPU. On MPS, dropout would differ in the second run.
    generator = torch.mps if model.device.type == "mps" else None
    enable_checkpointing(model, {"use_reentrant": False, "context_fn": partial(_same_surroundings, generator)})


def turn_off(model: Any) -> None:
    disable_checkpointing(model)
    model.disable_input_require_grads()  # transformers would leave that hook, and add one more each time.


def _same_surroundings(generator: Any) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A layer's second run comes after the model's call has ended, and on a GPU in another thread."""
    first, second = same_random_numbers(generator) if generator else (nullcontext(), nullcontext())
    layout, positions = unfolding.current_layout(), last_layer.current_positions()

    @contextmanager
    def again() -> Iterator[None]:
        with second, unfolding.laid_out(layout), last_layer.narrowed_to(positions):
            yield

    return first, again()


def same_random_numbers(generator: Any) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """What surrounds a layer's first run, and its second."""
    states = []

    @contextmanager
    def first() -> Iterator[None]:
        states.append(generator.get_rng_state())
        yield

    @contextmanager
    def second() -> Iterator[None]:
        now = generator.get_rng_state()
        generator.set_rng_state(states[0])
        try:
            yield
        finally:
            generator.set_rng_state(now)

    return first(), second()


def without_cached_casts(device: torch.device) -> torch.autocast:
    """Or autocast would hold a rounded copy of every trained weight, which the second run makes again anyway."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)
