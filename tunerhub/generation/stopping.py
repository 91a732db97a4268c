"""Making a result stop where its trained answers end."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from tunerhub.errors import UserError
from tunerhub.models.source import ModelSource
from tunerhub.textfile import read_json_object

GENERATION = "generation_config.json"
RECORDED = "base_stop_ids"


def stop_ids(model: Any) -> list[int]:
    return _listed(model.generation_config.eos_token_id)


def base_stop_ids(source: ModelSource, tokenizer: PreTrainedTokenizerBase, loaded: Any = None) -> list[int]:
    """The base's own end tokens. peft opens an adapter with the base's generation config, so it stops on no others."""
    recorded = recorded_stop_ids(source) if source.adapter else []
    if recorded:
        return recorded
    if loaded is not None:
        configured = loaded.generation_config.eos_token_id
    elif (source.base.folder / GENERATION).is_file():
        configured = read_json_object(source.base.folder / GENERATION).get("eos_token_id")
    else:
        configured = source.config.get("eos_token_id")
    return list(dict.fromkeys([*_listed(configured), *_listed(tokenizer.eos_token_id)]))


def recorded_stop_ids(source: ModelSource) -> list[int]:
    """What `base_stop_ids` was when a result was trained."""
    return _listed(source.record().get(RECORDED))


def set_stop_tokens(
    model: Any, tokenizer: PreTrainedTokenizerBase, trained: Collection[int], source: ModelSource
) -> list[int]:
    """Make the model stop on the tokens that end its trained turns. Returns those that it didn't stop on before."""
    if source.adapter and (source.adapter.folder / GENERATION).is_file():
        model.generation_config = _read(source.adapter.folder / GENERATION)
    config = model.generation_config
    end = tokenizer.eos_token_id
    old = _listed(config.eos_token_id)
    new = sorted({*trained, end} - {None, *old})
    if new:
        config.eos_token_id = sorted(old + new, key=lambda index: index != end)
    if end is not None and end not in _listed(getattr(model.config, "eos_token_id", end)):
        model.config.eos_token_id = end
    for role in ("pad_token_id", "bos_token_id"):
        if getattr(tokenizer, role) is not None:
            setattr(config, role, getattr(tokenizer, role))
    # With this flag set, transformers may rebuild the config from config.json when it generates.
    config._from_model_config = False
    return [index for index in new if index in trained]


def also_stop_on(model: Any, ids: Collection[int]) -> None:
    new = sorted(set(ids).difference(stop_ids(model)))
    if new:
        model.generation_config.eos_token_id = stop_ids(model) + new


def _read(path: Path) -> GenerationConfig:
    try:
        return GenerationConfig.from_dict(read_json_object(path))
    except ValueError as error:
        raise UserError(f"{path} is not a valid generation config: {error}") from error


def _listed(ids: Any) -> list[int]:
    return [index for index in (ids if isinstance(ids, list | tuple) else [ids]) if isinstance(index, int)]
