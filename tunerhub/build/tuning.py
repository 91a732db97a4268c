"""Making a loaded base ready to train: rows for new tokens, the tokens that end answers, and the tuner."""

from dataclasses import replace
from typing import Any

import torch

from tunerhub import console
from tunerhub.build import sketch
from tunerhub.build.builder import Builder
from tunerhub.engines.base import Engine
from tunerhub.errors import UserError, some
from tunerhub.generation import stopping
from tunerhub.models import classifier, embeddings, end_tokens, padding, parts
from tunerhub.models.family import ModelFamily
from tunerhub.models.placement import Placement
from tunerhub.preprocessors.pipeline import Data
from tunerhub.runs.signature import Signature
from tunerhub.tuners import experts
from tunerhub.tuners.full import Full


def check_experts(builder: Builder) -> None:
    """Refuse what would keep adapters off the experts, before any weights load."""
    options = builder.settings.model
    if not getattr(builder.tuner.options, "experts", False):
        return
    if options.use_kernels:
        raise UserError("tuner.experts is true, but the kernels of model.use_kernels would pass over those adapters.")
    is_as_configured = type(builder.family) is ModelFamily and builder.job.objects.model is None
    if builder.source.adapter or not is_as_configured:
        return
    stored = dict(getattr(builder.model_config, "quantization_config", None) or {})
    # bitsandbytes leaves experts alone, and transformers undoes MXFP4 unless it has kernels for it.
    if stored.get("quant_method") not in (None, "bitsandbytes", "mxfp4") and not stored.get("dequantize"):
        raise experts.quantised_error()
    with console.silenced():
        shapes = sketch.model_of(builder.model_config, options, Placement(torch.device("meta"), torch.float32))
    experts.target_parameters(shapes)


def tune_for_training(builder: Builder, engine: Engine, data: Data, signature: Signature, model: Any) -> Any:
    if any(weight.is_meta for weight in model.parameters()):
        raise UserError("model.device_map left some weights offloaded, and those can't take part in training.")
    base_rows = embeddings.size(model)
    trained_rows = _add_token_rows(builder, data, model)
    if data.labels:
        has_other_labels = builder.labels is not None and not data.labels.can_use_head_of(builder.labels)
        classifier.start_head(model, builder.settings.train.seed, has_other_labels)
    else:
        trained_rows.update(_learn_to_stop(builder, engine, data, signature, model))

    pads = signature.pads_vocabulary and embeddings.size(model) > base_rows and not data.labels
    if pads and isinstance(builder.tuner, Full):
        padding.add_rows(model)
    torch.manual_seed(builder.settings.train.seed)  # The adapter starts the same whatever was loaded or added.
    with engine.tuning():
        tuned = builder.tuner.tune(model, sorted(trained_rows), builder.source, builder.family)
        if pads and builder.tuner.continues_adapters:
            padding.add_hidden_rows(model)
    head = parts.head_modules(model).values()
    if not all(any(weight.requires_grad for weight in part.parameters()) for part in head):
        raise UserError(f"tuner.type = {builder.settings.tuner.name!r} leaves the classifier's head frozen.")
    _check_vision(builder, model)
    return tuned


def _check_vision(builder: Builder, model: Any) -> None:
    vision = getattr(builder.tuner.options, "vision", "frozen")
    if vision == "frozen":
        return
    projector = parts.projector(model)
    if not parts.any_trains(projector if vision == "projector" else parts.vision_modules(model) - projector):
        part = "projector" if vision == "projector" else "tower"
        raise UserError(
            f"tuner.vision = {vision!r}, but nothing of the model's {part} would train. An adapter that is continued "
            "keeps its own layers; to add some, merge it first, with `tunerhub export --merge`."
        )


def _learn_to_stop(builder: Builder, engine: Engine, data: Data, signature: Signature, model: Any) -> list[int]:
    """Returns the ids whose rows must train for that."""
    new_ends = stopping.set_stop_tokens(model, builder.tokenizer, data.stats.stop_ids, builder.source)
    if any(rows.are_unanswered.any() for rows in data.sets):
        stopping.also_stop_on(model, data.preprocessor.answer_ends())
    return _end_token_rows(builder, engine, data, model, new_ends) if signature.learns_end_tokens else []


def _add_token_rows(builder: Builder, data: Data, model: Any) -> set[int]:
    """Returns the ids whose rows must train."""
    rows: set[int] = set()
    for plugin in data.plugins.values():
        rows.update(plugin.edit_model(model, builder.tokenizer, data.stats.control_ids))
    if builder.job.objects.tokenizer is not None or builder.settings.model.tokenizer:
        rows.update(_ids_beyond_base(builder, min(len(builder.tokenizer), embeddings.size(model))))
    if data.stats.highest_id >= embeddings.size(model):
        raise UserError(
            f"the data has the token id {data.stats.highest_id}, but the model has only {embeddings.size(model)} "
            "embedding rows. The preprocessing plugin special_tokens adds rows; is it removed?"
        )
    return rows


def _ids_beyond_base(builder: Builder, size: int) -> range:
    """The ids that a tokenizer from elsewhere has beyond the base's own. An adapter must carry their rows."""
    source = builder.source
    try:
        own = builder.family.load_tokenizer(replace(source, tokenizer=source.base)) if source.base.name else None
    except UserError:
        own = None
    return range(0) if own is None else range(len(own), size)


def _end_token_rows(builder: Builder, engine: Engine, data: Data, model: Any, new_ends: list[int]) -> list[int]:
    """The ids whose rows must train, because answers end with a token that the model did not stop on."""
    base_ends = data.preprocessor.base_stop_ids
    ends = [index for index in new_ends if index not in base_ends]
    if not ends:
        return []
    names = some(builder.tokenizer.convert_ids_to_tokens(ends))
    console.note(f"answers end with {names}, which the model did not stop on, so that embedding trains too.")
    continues = builder.source.adapter or getattr(builder.tuner.options, "init_from", None)
    if continues or model.config.is_encoder_decoder:
        return ends
    with engine.running_as_loaded(model):
        return ends + end_tokens.fit_rows(model, data.train, [*ends, *base_ends[:1]])
