"""Refusing the releases whose config asks for something that isn't reproduced."""

from collections.abc import Mapping
from typing import Any

from tunerhub import UserError


def require(config: Mapping[str, Any], **covered: object) -> None:
    """Each of these keys must be absent, or have the given value."""
    if config.get("quantization_bit"):
        raise UserError("it is in the publisher's own 4 or 8 bits. Name the 16-bit release, with tuner.type=qlora")
    if config.get("pre_seq_len"):
        raise UserError("it has a P-Tuning prefix (pre_seq_len), which is not covered")
    for key, value in covered.items():
        if config.get(key, value) != value:
            raise UserError(f"its config has {key} = {config[key]!r}, and only {value!r} is covered")
