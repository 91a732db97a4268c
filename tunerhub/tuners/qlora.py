"""Low-rank adapters beside a base that bitsandbytes has quantised."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from tunerhub import console, libraries
from tunerhub.component import Mark
from tunerhub.errors import UserError
from tunerhub.models import quantised
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource
from tunerhub.tuners.lora import Lora


class QLora(Lora):
    """Train low-rank adapters beside quantised weights."""

    class Options(Lora.Options):
        bits: Annotated[Literal[4, 8], Mark.IN_BUNDLE] = 4
        """4 is NF4 with double quantisation; 8 is LLM.int8."""

    options: Options

    def place(self, placement: Placement) -> Placement:
        # transformers would miss it only once the weights are downloaded.
        libraries.require("bitsandbytes", "a quantised base (tuner.type = 'qlora')")
        if self.options.bits == 8:
            return replace(placement, quantization=BitsAndBytesConfig(load_in_8bit=True))
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=placement.dtype,
        )
        return replace(placement, quantization=config)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        # peft's prepare_model_for_kbit_training is left out on purpose: it copies the frozen weights to fp32.
        share = self._quantised_share(model)
        bits = self.options.bits
        if share == 0:
            advice = "Use lora; a model that is passed as an object must be loaded with a BitsAndBytesConfig."
            raise UserError(f"tuner.type = 'qlora', but none of the model's weights are in {bits} bits. {advice}")
        message = f"{share:.0%} of the weights outside the embeddings are in {bits} bits"
        if share < 0.5:
            console.warn(f"only {message}; bitsandbytes can't quantise fused experts, so little memory is saved.")
        else:
            console.say(f"qlora: {message}")
        return super().apply(model, token_ids, source)

    def _quantised_share(self, model: PreTrainedModel) -> float:
        packed = other = 0
        for module in model.modules():
            if quantised.bits_of(module) == self.options.bits:
                packed += quantised.weights_in(module)
            elif not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings():
                other += sum(parameter.numel() for parameter in module.parameters(recurse=False))
        return packed / max(1, packed + other)
