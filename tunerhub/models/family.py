"""Model families: how a kind of checkpoint is recognised and loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tunerhub import console, registry
from tunerhub.component import Component
from tunerhub.config.schema import ModelOptions
from tunerhub.errors import RunError, UserError, cause, some, suggest
from tunerhub.hub import Location
from tunerhub.hub.failures import explained
from tunerhub.libraries.transformers import keep_soft_caps
from tunerhub.models import classifier, embeddings, parts, processor_files
from tunerhub.models.layout import Layout
from tunerhub.models.placement import Placement, is_out_of_memory
from tunerhub.models.source import ModelSource
from tunerhub.textfile import read_json_object

GENERIC = "transformers"
# For publishers' checkpoints, which have no record: by model_type, or by architecture where a config may have no type.
_OUR_PLUGINS = {
    "baichuan": "tunerhub-baichuan",
    "chatglm": "tunerhub-chatglm",
    "chatglm_6b": "tunerhub-chatglm",
    "MiniCPMForCausalLM": "tunerhub-minicpm",
}
# The second holds a model's own code, which is saved with it.
_STOCK_PACKAGES = ("transformers", "transformers_modules")


class ModelFamily(Component):
    """Any language model that transformers can load. A plugin's family overrides what differs."""

    kind = "models"
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Config nodes for this family, such as {"tuner.target_modules": ["W_pack"]}. Every other layer beats them."""

    Options = ModelOptions  # type: ignore[assignment]
    options: ModelOptions

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Whether `model.type: auto` should pick this family for a config.json."""
        return False

    def load_config(self, source: ModelSource) -> PreTrainedConfig:
        if not self.options.trust_remote_code:
            _check_plugin(source, unclaimed=type(self) is ModelFamily and self.options.type == "auto")
        with loading("config", source.base.name):
            return self._with_overrides(source.config, AutoConfig.from_pretrained(**self._from(source.base)))

    def load_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerBase:
        with loading("tokenizer", source.tokenizer.name):
            tokenizer = AutoTokenizer.from_pretrained(**self._from(source.tokenizer))
        # With no files to read, transformers builds an empty tokenizer of the model's class.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1 and not tokenizer.tokenize("a b c 1"):
            raise UserError(f"{source.tokenizer.name} has no tokenizer files. Name some with model.tokenizer.")
        # A multimodal model may have it only in its processor's file, which the tokenizer doesn't read.
        path = source.file("chat_template.json")
        if path and not tokenizer.chat_template:
            tokenizer.chat_template = read_json_object(path).get("chat_template")
        return tokenizer

    def load_processor(self, source: ModelSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
        """transformers' processor, called once a row has an image. It may keep and change the tokenizer."""
        with loading("processor", source.base.name):
            return processor_files.load(source.processor_folder(), config, tokenizer)

    def load_model(self, source: ModelSource, config: PreTrainedConfig, placement: Placement) -> PreTrainedModel:
        with loading("weights", source.base.name):
            files = self._from(source.base, weights=True)
        return self._from_pretrained(parts.auto_class(config), files, source, config, placement)

    def layout(self, config: PreTrainedConfig) -> Layout:
        """The publisher's names for layers, where the loaded model has others. Targets and adapters may use them."""
        return Layout()

    def after_tuner(self, model: Any) -> None:
        """Called once the tuner has chosen what trains, for what the model must then do differently."""

    def reads_as_stock(self, source: ModelSource) -> bool:
        """Whether transformers alone makes the same model of the base's files, so that peft can open an adapter."""
        return type(self) is ModelFamily

    def _with_overrides(self, stored: Mapping[str, Any], config: PreTrainedConfig) -> PreTrainedConfig:
        overrides = self.options.config_overrides
        return type(config).from_dict(_overridden(stored, overrides, config)) if overrides else config

    def _from_pretrained(
        self, cls: Any, files: Mapping[str, Any], source: ModelSource, config: PreTrainedConfig, placement: Placement
    ) -> PreTrainedModel:
        attention = self.options.attn_implementation
        bits = classifier.unquantised_head(placement.quantization, config)
        quantization = {"quantization_config": bits} if bits else {}
        with loading("weights", source.base.name):
            model, report = cls.from_pretrained(
                config=config,
                dtype=placement.dtype,
                device_map=None if placement.partitioned else self.options.device_map or {"": str(placement.device)},
                attn_implementation=None if attention == "auto" else attention,
                use_kernels=self.options.use_kernels,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **quantization,
                **files,
            )
        if attention == "auto":
            keep_soft_caps(model)
        lacking = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
        if parts.classifies(config):
            lacking = classifier.note_unloaded(model, lacking)
        if lacking:
            raise UserError(
                f"{source.base.name} has no weights of the right shape for {some(lacking)}, "
                f"so as a {type(model).__name__} they would be random."
            )
        return model

    def _from(self, location: Location, weights: bool = False) -> dict[str, Any]:
        return location.pretrained(weights) | {"trust_remote_code": self.options.trust_remote_code}


def recognise(config: Mapping[str, Any]) -> str:
    """The name of the one family that recognises a config.json, or else the generic one."""
    matches = []
    for name in registry.names("models"):
        try:
            family = registry.resolve("models", name, f"the model family {name!r}")
            assert issubclass(family, ModelFamily)
            if family.recognises(config):
                matches.append(name)
        except Exception as error:
            reason = error if isinstance(error, UserError) else f"the model family {name!r} failed: {cause(error)}"
            console.warn(f"{reason} (skipped)")
    if len(matches) > 1:
        raise UserError(f"the families {' and '.join(matches)} all recognise the model. Pick one with model.type.")
    return matches[0] if matches else GENERIC


def needed_plugin(family: ModelFamily, source: ModelSource, config: Any, tokenizer: Any, adapter: bool) -> str | None:
    """The package without which a result can't be opened, if any."""
    if adapter and not family.reads_as_stock(source):
        return registry.package_of(type(family))
    foreign = [cls for cls in (type(config), type(tokenizer)) if cls.__module__.split(".")[0] not in _STOCK_PACKAGES]
    return registry.package_of(foreign[0]) if foreign else None


def _check_plugin(source: ModelSource, unclaimed: bool) -> None:
    """Refuse a model whose plugin is not at work. `unclaimed` says that no family recognised it, and none was named."""
    kind = str(source.config.get("model_type"))
    names = [] if kind in CONFIG_MAPPING else [kind, *map(str, source.config.get("architectures") or ())]
    ours = next((_OUR_PLUGINS[name] for name in names if name in _OUR_PLUGINS), None)
    if ours in registry.plugin_versions():
        raise UserError(
            f"the plugin {ours} has not taken {source.base.name}: either model.type names another family, or this is "
            "a variant that the plugin doesn't cover. The model's own code runs only with model.trust_remote_code=true."
        )
    if ours:
        raise UserError(
            f"{source.base.name} needs the plugin {ours}. In a clone of tunerhub: pip install plugins/{ours}"
        )
    recorded = source.record().get("plugin") if unclaimed else None
    # Unlike the others, a whole model's classes are at work as soon as they are imported.
    if recorded and (source.adapter or kind not in CONFIG_MAPPING):
        raise UserError(
            f"{source.named.name} needs the plugin {recorded}, but no installed model family recognises it. "
            "Install that plugin, or name its family with --cfg model.type=FAMILY."
        )


def length_limit(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int | None:
    text = config.get_text_config()
    limits = [getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length")]
    limits.append(tokenizer.model_max_length)
    stated = [limit for limit in limits if isinstance(limit, int) and 1 < limit < 2**30]
    if stated and parts.is_encoder(config):
        return min(stated)  # RoBERTa counts two positions that no token can have.
    return next(iter(stated), None)


def check_length(model: PreTrainedModel, limit: int | None, longest: int) -> None:
    if limit is None or longest <= limit:
        return
    message = f"the longest example has {longest} tokens, but the model was made for {limit}"
    tables = {module for module in model.modules() if isinstance(module, nn.Embedding)} - set(embeddings.layers(model))
    if any(limit <= table.num_embeddings < longest for table in tables):
        raise UserError(f"{message}, and has no more positions. Lower preprocessor.sequence_length.")
    console.warn(f"{message}.")


@contextmanager
def loading(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(
                f"the {what} of {name} don't fit the device ({cause(error)}). Use tuner.type=qlora to train, "
                "spread the model with model.device_map, or set train.device=cpu."
            ) from error
        if isinstance(error, RuntimeError) and "memory" in str(error):
            raise
        needs_code = "trust_remote_code" in str(error)
        reason = "it needs its own code, which runs only with model.trust_remote_code=true" if needs_code else None
        raise UserError(f"the {what} of {name} can't be loaded: {reason or explained(error)}") from error


def _overridden(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], config: PreTrainedConfig, node: str = "config_overrides"
) -> dict[str, Any]:
    """config.json with changes. They go in before the config is built, so that what it derives follows them."""
    result = dict(stored)
    for key, value in overrides.items():
        current = getattr(config, key, None)
        if key in ("rope_scaling", "rope_parameters", "rope_theta") and getattr(config, "rope_parameters", None):
            # Given apart, transformers would ignore a new theta, and reset it under a new scaling.
            change = {"rope_theta": value} if key == "rope_theta" else dict(value or {"rope_type": "default"})
            if "type" in change:
                change["rope_type"] = change["type"]
            result["rope_parameters"] = {**config.rope_parameters, **(result.get("rope_parameters") or {}), **change}
            if "factor" in change and result["rope_parameters"].get("rope_type") == "default":
                raise UserError(f"model.{node}.{key} has a factor but no rope_type, such as linear or yarn.")
            result = {name: item for name, item in result.items() if name not in ("rope_scaling", "rope_theta")}
        elif not hasattr(config, key):
            raise UserError(f"model.{node}.{key} is not in a {type(config).__name__}. {suggest(key, config.to_dict())}")
        elif isinstance(current, PreTrainedConfig) and isinstance(value, Mapping):
            result[key] = _overridden(result.get(key) or {}, value, current, f"{node}.{key}")
        else:
            result[config.attribute_map.get(key, key)] = value
    return result
