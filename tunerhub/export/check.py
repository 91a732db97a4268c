"""Whether written files behave as the trained model did, when stock transformers and peft open them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tunerhub.errors import RunError, cause
from tunerhub.export import prompting
from tunerhub.generation.stopping import stop_ids
from tunerhub.models import classifier, embeddings, parts
from tunerhub.models.labels import Labels
from tunerhub.models.placement import Placement, autocast
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.preprocessors.base import Preprocessor

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
INT8_TOLERANCE = 0.15
"""LLM.int8 also rounds activations, which a merged model does not."""
_ADDED_TOKENS = 64
_MEDIA_TOKENS = tuple(f"{medium}_token_{key}" for medium in ("image", "video", "audio") for key in ("id", "index"))
_AUTO = {"CAUSAL_LM": peft.AutoPeftModelForCausalLM, "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM}
_TEXTS = (
    "Hello",
    "What is 17 × 23? Réponds en français, 谢谢。",
    "The parcel came late and the box was torn, but the lamp inside works well.",
    "Why?",
    "I would like to change the address on my account before the next order is sent.",
)


@dataclass(frozen=True)
class Behaviour:
    logits: Tensor
    prompts: list[list[int] | None]
    stop_ids: set[int]
    labels: Labels | None = None


class Probe:
    """A short conversation, followed by the tokens that were added last, whose rows may have been trained."""

    def __init__(self, preprocessor: Preprocessor, limit: int | None, placement: Placement) -> None:
        self.preprocessor = preprocessor
        self.placement = placement
        added = sorted(preprocessor.tokenizer.get_added_vocab().values())[-_ADDED_TOKENS:]
        self.ids = [*preprocessor.prompt_ids(prompting.PROBES[-1]), *added][-min(limit or 512, 512) :]

    def of_trained(self, model: Any) -> Behaviour:
        # An image's token with no image behind it is an error.
        media = {value for key, value in model.config.to_dict().items() if key.endswith(_MEDIA_TOKENS)}
        rows = embeddings.size(model)  # A tokenizer may have more tokens.
        self.ids = [token for token in self.ids if token not in media and token < rows]
        return Behaviour(self.logits(model), prompting.expected_ids(self.preprocessor), set(stop_ids(model)))

    def of_files(self, folder: Path, model: Any) -> Behaviour:
        tokenizer = prompting.saved_tokenizer(folder, self.preprocessor)
        prompts = [prompting.stock_ids(tokenizer, messages, self.preprocessor) for messages in prompting.PROBES]
        if hasattr(model, "peft_config"):  # peft leaves that to the user, and the card says so.
            model.get_base_model().generation_config = GenerationConfig.from_pretrained(folder)
        return Behaviour(self.logits(model.eval()), prompts, set(stop_ids(model)))

    @torch.no_grad()
    def logits(self, model: Any) -> Tensor:
        ids = torch.tensor([self.ids], device=model.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        start = list(self.preprocessor.decoder_start)
        if start:
            inputs["decoder_input_ids"] = ids.new_tensor([start + self.ids[len(start) :]])
        with autocast(self.placement.device, self.placement.dtype):
            logits = model(**inputs, use_cache=False).logits[0].float().cpu()
        return logits[:, : len(self.preprocessor.tokenizer)]


class ClassifierProbe(Probe):
    """A few texts. Those that the files are asked about are in one batch, which their own tokenizer pads."""

    def __init__(self, preprocessor: Preprocessor, limit: int | None, placement: Placement) -> None:
        self.preprocessor, self.placement, self.limit = preprocessor, placement, limit
        tokenizer = copy.deepcopy(preprocessor.tokenizer)  # It would be saved with the padding that it last used.
        self.batches = [self._encoded(tokenizer, [text]) for text in _TEXTS]

    def of_trained(self, model: Any) -> Behaviour:
        return self._behaviour(model, self.preprocessor.tokenizer, self.batches)

    def of_files(self, folder: Path, model: Any) -> Behaviour:
        tokenizer = prompting.saved_tokenizer(folder, self.preprocessor)
        return self._behaviour(model.eval(), tokenizer, [self._encoded(tokenizer, _TEXTS)])

    def logits(self, model: Any) -> Tensor:
        return self._logits(model, self.batches)

    def _behaviour(self, model: Any, tokenizer: Any, batches: list[Any]) -> Behaviour:
        prompts = [prompting.stock_ids(tokenizer, messages, self.preprocessor) for messages in prompting.PROBES]
        return Behaviour(self._logits(model, batches), prompts, set(), Labels.in_config(model.config.to_dict()))

    def _encoded(self, tokenizer: Any, texts: Sequence[str]) -> Any:
        cutting = {"truncation": True, "max_length": self.limit} if self.limit else {}
        return tokenizer(list(texts), padding=True, return_tensors="pt", **cutting)

    @torch.no_grad()
    def _logits(self, model: Any, batches: list[Any]) -> Tensor:
        with autocast(self.placement.device, self.placement.dtype):
            logits = torch.cat([model(**batch.to(model.device)).logits.float().cpu().flatten() for batch in batches])
        # `gap` takes each row from its mean, but here a shift of all outputs is a difference too.
        return torch.cat([logits, -logits])[None]


def probe_for(preprocessor: Preprocessor, limit: int | None, placement: Placement) -> Probe:
    return (ClassifierProbe if parts.classifies(preprocessor.model_config) else Probe)(preprocessor, limit, placement)


def gap(trained: Tensor, other: Tensor) -> float:
    """The root mean square of the difference between two sets of logits, as a share of the first's own spread."""
    if trained.shape != other.shape:
        return float("inf")
    difference, spread = torch.zeros(2, dtype=torch.float64)
    for rows in zip(trained, other, strict=True):  # A token at a time, since all of them in fp64 are large.
        first, second = (row.double() - row.double().mean() for row in rows)
        difference += (first - second).square().sum()
        spread += first.square().sum()
    return float((difference / spread).sqrt().nan_to_num(float("inf")))


def reopen(folder: Path, placement: Placement, device_map: Any = None, base_config: Any = None) -> Any:
    """`base_config` is for an adapter whose base was loaded with changes to its config."""
    options: dict[str, Any] = {
        "dtype": placement.dtype,
        "device_map": device_map or {"": str(placement.device)},
        "use_kernels": False,
    }
    try:
        if (folder / ADAPTER_CONFIG).exists():
            if (folder / "config.json").exists():  # A classifier's.
                base_config = AutoConfig.from_pretrained(folder)
            bits = classifier.unquantised_head(placement.quantization, base_config)
            options |= {"quantization_config": bits} if bits else {}
            config = peft.PeftConfig.from_pretrained(folder)
            if base_config is not None:
                return _on_changed_base(folder, config, base_config, options)
            return _AUTO.get(config.task_type, peft.AutoPeftModel).from_pretrained(str(folder), **options)
        auto = parts.auto_class(AutoConfig.from_pretrained(folder))
        model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    except Exception as error:  # It may ask the hub for a base, and lets the errors of its HTTP library through.
        raise RunError(f"stock transformers can't open the export ({cause(error)}), so nothing was written.") from error
    if report["missing_keys"]:
        raise RunError(
            f"stock transformers finds no {min(report['missing_keys'])} in the export, so nothing was written."
        )
    return model


def _on_changed_base(folder: Path, adapter: Any, config: Any, options: dict[str, Any]) -> Any:
    base = parts.auto_class(config).from_pretrained(
        adapter.base_model_name_or_path, revision=adapter.revision, config=config, **options
    )
    size = len(AutoTokenizer.from_pretrained(folder))
    if size > len(base.get_input_embeddings().weight):
        base.resize_token_embeddings(size)
    return peft.PeftModel.from_pretrained(base, str(folder))


def compare(trained: Behaviour, files: Behaviour, tolerance: float, flag: str = "--dtype") -> float:
    """The gap in logits, if all is well. `flag` is the one that chose the precision."""
    logit_gap = gap(trained.logits, files.logits)
    problems = []
    if not logit_gap <= tolerance:
        problems.append(
            f"its logits differ by {logit_gap:.2g} of their spread, more than {tolerance:g} (a wider {flag} may help, "
            "and --tolerance allows more)"
        )
    if trained.prompts != files.prompts:
        problems.append("its tokenizer or template writes another prompt")
    if trained.labels != files.labels:
        problems.append("it has other labels")
    if trained.stop_ids != files.stop_ids:
        problems.append(f"it stops on {sorted(files.stop_ids)}, not {sorted(trained.stop_ids)}")
    if problems:
        raise RunError(f"the export is not the trained model: {'; '.join(problems)}. Nothing was written.")
    return logit_gap
