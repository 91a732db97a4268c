"""Writing an adapter, and reading one to continue. peft ignores keys that don't fit; here any such key is an error."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from tunerhub import console
from tunerhub.errors import UserError, cause, some
from tunerhub.libraries import peft_keys
from tunerhub.libraries.peft import name_layers
from tunerhub.libraries.peft_keys import PREFIX
from tunerhub.models import embeddings, parts, streaming
from tunerhub.models.layout import Layout
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.textfile import read_json_object
from tunerhub.tuners import rslora

WEIGHTS = "adapter_model.safetensors"
_ROWS = ".token_adapter.trainable_tokens_delta"
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def read_config(folder: Path) -> LoraConfig:
    stored = read_json_object(folder / ADAPTER_CONFIG)
    if stored.get("peft_type") != "LORA":
        raise UserError(f"{folder} is a {stored.get('peft_type')} adapter; only LoRA adapters can be continued.")
    if stored.get("megatron_config"):
        raise UserError(f"{folder} is a Megatron adapter, which would make peft import a module that it names.")
    try:
        return name_layers(rslora.unfolded(LoraConfig.from_pretrained(str(folder)), folder))
    except (TypeError, ValueError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG} is not a valid LoRA config ({cause(error)}).") from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """From an adapter folder, a checkpoint, or a file of tensors under their peft names."""
    files = [path] if path.is_file() else sorted(path.glob("weights-*.safetensors"))
    files = files or [file for file in (path / WEIGHTS, path / "adapter_model.bin") if file.is_file()][:1]
    if not files:
        raise UserError(f"{path} has no {WEIGHTS}.")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors.update(streaming.read_tensors(file))
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError, TypeError) as error:
            raise UserError(f"{file} is not a file of tensors ({cause(error)}).") from error
    return {_saved_name(key): tensor for key, tensor in tensors.items()}


def write_weights(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Under the keys by which stock peft finds each tensor's layer."""
    names = peft_keys.misplaced(model, tensors)
    lost = [_adapted_layer(key) for key, name in names.items() if not name]
    if lost:
        console.warn(
            f"outside tunerhub, peft would open the result without the adapters of {some(dict.fromkeys(lost), 1)}. "
            "Export it with --merge."
        )
    stored = {names.get(key) or key: tensor for key, tensor in tensors.items()}
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})


def translate_config(config: LoraConfig, layout: Layout, tensors: dict[str, Tensor]) -> None:
    """Put the loaded model's names for layers in place of the publisher's. `tensors` has the former already."""
    if layout == Layout():
        return
    if isinstance(config.target_modules, str):  # A pattern can't be translated, but the weights show what it matched.
        adapted = {_adapted_layer(key) for key in tensors if ".lora_" in key}
        config.target_modules = adapted
    for option in ("target_modules", "exclude_modules", "modules_to_save"):
        names = getattr(config, option)
        if isinstance(names, list | set):
            setattr(config, option, type(names)(layout.names(*names)))
    for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        by_name = getattr(config, option)
        if isinstance(by_name, dict):
            pattern = next((name for name in by_name if not re.fullmatch(r"[\w.]+", name)), None)
            if pattern:
                raise UserError(f"the adapter's {option} has the pattern {pattern!r}. Write out the layers' names.")
            setattr(config, option, {new: value for name, value in by_name.items() for new in layout.names(name)})


def swap_head(tensors: dict[str, Tensor], config: LoraConfig, model: PreTrainedModel) -> None:
    """For a language model's adapter on a classifier: what it had trained of its own head goes, and the new trains."""
    for key in [key for key in tensors if key.startswith(f"{PREFIX}lm_head.")]:
        del tensors[key]
    head = parts.head_modules(model)
    config.modules_to_save = sorted({*(config.modules_to_save or ()), *head})
    for name, module in head.items():
        tensors |= {f"{PREFIX}{name}.{key}": weight.detach() for key, weight in module.named_parameters()}


def fit_embeddings(tensors: dict[str, Tensor], config: LoraConfig, model: PreTrainedModel, folder: Path) -> None:
    """Bring the whole embeddings that peft saves after a resize to this model's size, which holds every token."""
    whole = tuple(config.modules_to_save or ())
    layers = embeddings.input_and_head(model)
    is_untied = embeddings.is_tied(model) and any(name.endswith(whole) for name in layers)
    for name, layer in layers.items():
        stem = f"{PREFIX}{name}"
        matrix = layer.weight.detach()
        tensors.pop(f"{stem}.original_module.weight", None)  # What the trained copy has replaced.
        if f"{stem}.modules_to_save.weight" in tensors:
            tensors[f"{stem}.weight"] = tensors.pop(f"{stem}.modules_to_save.weight")
        for key in tensors.keys() & {f"{stem}.weight", f"{stem}.base_layer.weight"}:
            # Its tokenizer shows that rows past the model's are padding, to a multiple of 64 or so.
            saved = tensors[key][: len(matrix) if (folder / "tokenizer_config.json").is_file() else None]
            fits = saved.shape[1:] == matrix.shape[1:]
            tensors[key] = torch.cat([saved, matrix[len(saved) :].to(saved)]) if fits else saved
        # A tied head whose embedding was replaced goes on with the old matrix, to which the resize added rows.
        if is_untied and not name.endswith(whole) and f"{stem}.weight" in tensors and not config.ensure_weight_tying:
            config.modules_to_save = [*whole, name]
    if is_untied and config.ensure_weight_tying:  # A checkpoint holds the shared matrix under one of its names.
        keys = [f"{PREFIX}{name}.weight" for name in layers]
        for key in tensors.keys() & keys:
            tensors |= {other: tensors[key] for other in keys if other not in tensors}


def fit_listed_experts(tensors: dict[str, Tensor], config: LoraConfig, model: PreTrainedModel, folder: Path) -> None:
    """In transformers 4 each expert was linear layers, whose adapters could have what those on fused experts can't."""
    if not (any(map(_ONE_EXPERT.search, tensors)) and parts.fused_experts(model)):
        return
    if config.use_dora:
        raise UserError(f"{folder} has DoRA on its experts, which peft can't open now that transformers fuses them.")
    if config.lora_dropout:
        console.note(f"{folder} opens without dropout, since peft has none for adapters on fused experts.")
        config.lora_dropout = 0.0


def take_rows(
    tensors: dict[str, Tensor], config: LoraConfig | None, model: PreTrainedModel
) -> dict[str, dict[int, Tensor]]:
    """Remove the embedding rows that the adapter trained from its tensors, and return them by layer and id."""
    rows: dict[str, dict[int, Tensor]] = {}
    indices = (config.trainable_token_indices if config else None) or {}
    whole = tuple(config.modules_to_save or ()) if config else ()
    for name, layer in embedding_layers(model).items():
        stem = f"{PREFIX}{name}"
        ids = _for_layer(indices, name) if isinstance(indices, dict) else indices
        delta = tensors.pop(f"{stem}{_ROWS}", None)
        if delta is not None:
            if len(ids) != len(delta) or max(ids) >= len(layer.weight):
                raise UserError(f"the adapter's token rows for {name} don't fit its config or the tokenizer.")
            rows[name] = dict(zip(ids, delta, strict=True))
        elif ids and (isinstance(indices, dict) or layer is model.get_input_embeddings()):
            raise UserError(f"the adapter lacks the weights {stem}{_ROWS}.")
        for key in (f"{stem}.weight", f"{stem}.base_layer.weight"):
            if key in tensors and not name.endswith(whole):
                rows[name] = _changed_rows(tensors.pop(key), layer.weight, key) | rows.get(name, {})
    if model.get_output_embeddings() is not None and embeddings.is_tied(model) and not whole:
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        tensors.pop(f"{PREFIX}{head}.weight", None)
    return rows


def embedding_layers(model: PreTrainedModel) -> dict[str, Any]:
    """By name, the layers whose rows peft trains apart. It ties only what shares the input embedding's matrix."""
    layers = embeddings.layers(model)
    if model.config.is_encoder_decoder and embeddings.only_claims_a_tie(model):
        layers[:1] = [half.get_input_embeddings() for half in (model.get_encoder(), model.get_decoder())]
    return {name: module for name, module in model.named_modules() if module in layers}


def load(model: Any, tensors: dict[str, Tensor], rows: dict[str, dict[int, Tensor]], path: Path) -> None:
    """Copy an adapter into a new peft model, which may have more trainable rows."""
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    # Such as those of transformers 4, which had layers for each expert.
    older = {key: tensors.pop(key) for key in sorted(tensors.keys() - expected.keys())}
    tensors |= peft_keys.converted(model, older)
    for key in [key for key in expected if key.endswith(_ROWS)]:
        layer = key.removeprefix(PREFIX).removesuffix(_ROWS)
        ids = _for_layer(model.peft_config["default"].trainable_token_indices, layer)
        kept = rows.get(layer, {})
        fresh = expected[key].float().cpu()
        tensors[key] = torch.stack([kept.get(token, fresh[row]).float() for row, token in enumerate(ids)])
    misshapen = {key for key in expected.keys() & tensors if expected[key].shape != tensors[key].shape}
    problems = {
        "lacks": expected.keys() - tensors.keys(),
        "has weights that fit no layer:": tensors.keys() - expected.keys(),
        "has the wrong shape for": misshapen,
    }
    if any(problems.values()):
        listed = "; and it ".join(f"{what} {some(sorted(keys), 2)}" for what, keys in problems.items() if keys)
        raise UserError(f"the adapter {path} does not fit the model: it {listed}.")
    with peft_keys.converting_nothing():
        missed = set_peft_model_state_dict(model, tensors).unexpected_keys
    if missed:
        raise UserError(f"peft could not load {some(missed, 2)} of the adapter {path} into this architecture.")


def _adapted_layer(key: str) -> str:
    return key.removeprefix(PREFIX).partition(".lora_")[0]


def _saved_name(key: str) -> str:
    key = re.sub(r"(?<=\.lora_magnitude_vector)(\.default)?\.weight$", "", key)
    return key.replace(".modules_to_save.default.", ".").replace(".default.", ".").removesuffix(".default")


def _for_layer(by_suffix: dict[str, list[int]], name: str) -> list[int]:
    return next((ids for suffix, ids in by_suffix.items() if name.endswith(suffix)), [])


def _changed_rows(saved: Tensor, base: Tensor, key: str) -> dict[int, Tensor]:
    """After a resize peft saves whole embeddings. The rows that differ from the base's go on as trainable rows."""
    if saved.shape[1] != base.shape[1] or len(saved) > len(base):
        raise UserError(
            f"the adapter's {key} has the shape {tuple(saved.shape)}, but the model's is {tuple(base.shape)}."
        )
    coarse = min(saved.dtype, base.dtype, key=lambda dtype: dtype.itemsize)
    differs = (saved.to(coarse) != base[: len(saved)].to("cpu", coarse)).any(1)
    return {index: saved[index] for index in differs.nonzero().flatten().tolist()}
