"""What tunerhub needs of peft and has no public way to ask for."""

import sys

from peft.tuners.lora import model as lora_model


def keep_bitsandbytes_optional() -> None:
    """Stop peft from importing bitsandbytes for each LoRA layer just because it is installed.

    That takes seconds, and fails where the build doesn't suit the machine. peft only asks in order to recognise
    quantised layers, and there is none unless the library has been imported.
    """
    lora_model.is_bnb_available = lora_model.is_bnb_4bit_available = _has_bitsandbytes


def _has_bitsandbytes() -> bool:
    return sys.modules.get("bitsandbytes") is not None
