"""Low-rank adapters, on peft."""

import copy
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tunerhub import console
from tunerhub.component import Mark, MaybePath
from tunerhub.errors import UserError
from tunerhub.libraries.peft import (
    can_name_weights,
    keep_bitsandbytes_optional,
    keeping_layers,
    misread_layers,
    name_weights,
)
from tunerhub.models import deferred, embeddings, parts
from tunerhub.models.source import ADAPTER_CONFIG, ModelSource
from tunerhub.tuners import adapter_files, experts, rslora, targets
from tunerhub.tuners.base import Tuner, VisionOptions

keep_bitsandbytes_optional()
_BY_WEIGHT = "layers_saved_by_weight"


class Lora(Tuner):
    """Train low-rank adapters beside frozen weights."""

    learning_rate: ClassVar[float] = 2e-4
    continues_adapters: ClassVar[bool] = True

    class Options(VisionOptions):
        rank: Annotated[PositiveInt, Mark.IN_BUNDLE] = 16
        """The adapters' rank."""
        alpha: Annotated[PositiveInt | PositiveFloat, Mark.IN_BUNDLE] = 32
        """An adapter's output is scaled by alpha / rank."""
        dropout: Annotated[float, Field(ge=0, lt=1), Mark.IN_BUNDLE] = 0.0
        """Dropout on the adapters' inputs."""
        target_modules: Annotated[Literal["all-linear"] | Annotated[list[str], Field(min_length=1)], Mark.IN_BUNDLE] = (
            "all-linear"
        )
        """The ends of layers' names. all-linear is the language model's linear layers: no head, router or vision."""
        experts: Annotated[bool, Mark.IN_BUNDLE] = False
        """Also give each of a mixture's fused experts adapters of its own. The router gets none."""
        init: Annotated[Literal["default", "gaussian"], Mark.IN_BUNDLE] = "default"
        """How the down-projections start: peft's Kaiming-uniform, or Gaussian."""
        dora: Annotated[bool, Mark.IN_BUNDLE] = False
        """DoRA: also train each output's magnitude, apart from its direction. It is slower."""
        rslora: Annotated[bool, Mark.IN_BUNDLE] = False
        """rsLoRA: scale by alpha over the rank's square root."""
        lora_plus: Annotated[PositiveFloat, Mark.IN_BUNDLE] = 1.0
        """LoRA+: the up-projections train at this many times the rate. Its paper suggests 16."""
        modules_to_save: Annotated[list[str], Mark.IN_BUNDLE] = Field(default_factory=list)
        """The ends of the names of modules that train whole, and are saved with the adapter."""
        init_from: Annotated[str | None, MaybePath(), Mark.ON_RESUME] = None
        """An adapter to continue: a folder, a run, a checkpoint, a hub id, or a file of tensors."""

        @model_validator(mode="after")
        def _peft_can_adapt_experts(self) -> Self:
            for option in ("dropout", "dora"):
                if self.experts and getattr(self, option):
                    raise ValueError(
                        f"peft has no {option} for adapters on fused experts. Unset tuner.{option} or tuner.experts."
                    )
            return self

    options: Options

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        given = source.adapter.folder if source.adapter else self.options.init_from
        start = Path(given).expanduser() if given else None
        stored = adapter_files.read_config(start) if start and not start.is_file() else None
        unadaptable = targets.unadaptable_projectors(model) if self.options.vision != "frozen" else []
        whole = targets.whole_modules(model, [*self.options.modules_to_save, *unadaptable], self.layout)
        gains_head = bool(stored and parts.classifies(model.config) and stored.task_type != "SEQ_CLS")
        config = self._continued(stored, model, whole) if stored else self._new(model, whole)
        if not (start or self.options.experts):
            experts.note_left_out(model, whole)
        tensors, rows = {}, {}
        if start:
            tensors = self.layout.convert(adapter_files.read_weights(start))
            if gains_head:
                adapter_files.swap_head(tensors, config, model)
            if stored:
                adapter_files.translate_config(config, self.layout, tensors)
                adapter_files.fit_embeddings(tensors, config, model, start)
                adapter_files.fit_listed_experts(tensors, config, model, start)
            rows = adapter_files.take_rows(tensors, config if stored else None, model)
        ids = sorted(set(token_ids).union(*rows.values()))
        config.trainable_token_indices = _trainable_rows(model, ids, config)
        _check_growth(model, source)
        tuned = _with_adapters(model, config)
        config.base_model_name_or_path, config.revision = source.base.for_peft()
        for parameter in self.state(tuned).values():
            parameter.data = parameter.data.float()
        if start:
            adapter_files.load(tuned, tensors, rows, start)
        return tuned

    def rate_multiple(self, name: str) -> float:
        return self.options.lora_plus if ".lora_B." in name or ".lora_embedding_B." in name else 1.0

    def describe(self, model: Any, folder: Path) -> None:
        config = model.peft_config["default"].to_dict() | {"inference_mode": True}
        config = name_weights(config, vars(model).get(_BY_WEIGHT, set()))
        text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
        (folder / ADAPTER_CONFIG).write_text(text + "\n", "utf-8")

    def save(self, model: Any, folder: Path) -> None:
        self.describe(model, folder)
        # Left to itself, peft would save the whole embeddings after a resize.
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
        tensors = {name: deferred.read(tensor).detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        adapter_files.write_weights(model, tensors, folder)

    def _targets(self, model: PreTrainedModel, whole: list[str]) -> list[str]:
        wanted = self.options.target_modules
        names = [wanted] if isinstance(wanted, str) else wanted
        return targets.resolve(model, names, self.layout, whole, self.options.vision_modules(model))

    def _new(self, model: PreTrainedModel, whole: list[str]) -> LoraConfig:
        return LoraConfig(
            r=self.options.rank,
            lora_alpha=self.options.alpha,
            lora_dropout=self.options.dropout,
            target_modules=self._targets(model, whole),
            target_parameters=experts.target_parameters(model, whole) if self.options.experts else None,
            use_dora=self.options.dora,
            use_rslora=self.options.rslora,
            modules_to_save=whole or None,
            ensure_weight_tying=embeddings.is_tied(model) and targets.has_embeddings(model, whole),
            init_lora_weights="gaussian" if self.options.init == "gaussian" else True,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )

    def _continued(self, stored: LoraConfig, model: PreTrainedModel, whole: list[str]) -> LoraConfig:
        """The adapter's own config, so that options of peft's that tunerhub lacks still hold."""
        options = self.options
        theirs = options_of(stored)
        scale = rslora.scale(options.alpha, options.rank, options.rslora)
        if math.isclose(scale, rslora.scale(stored.lora_alpha, stored.r, stored.use_rslora)):
            # An export spells rsLoRA's scale the other way.
            theirs |= {"alpha": options.alpha, "rslora": options.rslora}
        for key in ("rank", "alpha", "experts", "dora", "rslora", "modules_to_save", "target_modules"):
            given = getattr(options, key)
            if given != theirs[key] and not self._same_modules(model, key, theirs[key], whole):
                raise UserError(
                    f"tuner.{key} = {given!r}, but the adapter being continued has {theirs[key]!r}. Leave it unset."
                )
        config = copy.deepcopy(stored)
        config.lora_dropout = options.dropout
        config.inference_mode = False
        return config

    def _same_modules(self, model: PreTrainedModel, key: str, theirs: Any, whole: list[str]) -> bool:
        """Whether the option names modules, and the adapter's other names for them come to the same."""
        if key == "modules_to_save":
            return whole == targets.whole_modules(model, theirs, self.layout)
        if key == "target_modules":
            return set(self._targets(model, whole)) == set(targets.resolve(model, theirs, self.layout, whole))
        return False


def options_of(config: LoraConfig) -> dict[str, Any]:
    """An adapter's shape, as this tuner's options."""
    modules = config.target_modules or targets.ALL_LINEAR
    listed = [modules] if isinstance(modules, str) else sorted(modules)
    return {
        "rank": config.r,
        "alpha": config.lora_alpha,
        "dropout": config.lora_dropout,
        "target_modules": listed,
        "experts": bool(config.target_parameters),
        "dora": config.use_dora,
        "rslora": config.use_rslora,
        "modules_to_save": list(config.modules_to_save or ()),
    }


def _with_adapters(model: PreTrainedModel, config: LoraConfig) -> Any:
    config.task_type = parts.peft_task(model)
    by_class = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
    config.auto_mapping = None if config.task_type else by_class
    adapted, whole = copy.copy(config.target_modules), copy.copy(config.modules_to_save)
    misread = misread_layers(model, config)
    by_weight = misread if can_name_weights(model, config, misread) else set()
    if misread - by_weight:
        console.warn(
            f"outside tunerhub, this release of peft would load the adapter of {min(misread)} and its like onto the "
            "experts. Open it there with peft 0.22 or later, or export it with --merge."
        )
    with keeping_layers(misread):
        tuned = get_peft_model(model, config)
    # peft shortens a long list, and on loading would then match the short names to fused experts.
    config.target_modules, config.modules_to_save = adapted, whole
    vars(tuned)[_BY_WEIGHT] = by_weight
    experts.keep_factors_apart(tuned)
    return tuned


def _trainable_rows(model: PreTrainedModel, ids: list[int], config: LoraConfig) -> dict[str, list[int]] | None:
    """peft ties a tied head's rows to the embedding's by itself."""
    whole = config.modules_to_save or ()
    layers = [name for name in adapter_files.embedding_layers(model) if not name.endswith(tuple(whole))]
    if not (ids and layers):
        return None
    names = list(embeddings.input_and_head(model))
    adapted = config.target_modules if isinstance(config.target_modules, list | set | tuple) else []
    clash = next((target for target in adapted if targets.matching(names, target)), None)
    if clash:
        raise UserError(
            f"tuner.target_modules names {clash!r}, but peft can't both adapt that layer and train added tokens in "
            "it. Name it in tuner.modules_to_save instead, or leave it out."
        )
    if len(layers) > 1 and embeddings.only_claims_a_tie(model):
        # peft believes the config, and gives the head the embedding's rows unless the two lists differ.
        if len(ids) == 1:
            ids = [0, 1] if ids == [0] else [0, *ids]
        return dict.fromkeys(layers, ids) | {layers[-1]: ids[::-1]}
    return dict.fromkeys(layers, ids)


def _check_growth(model: PreTrainedModel, source: ModelSource) -> None:
    stored = source.config.get("vocab_size")
    if stored and embeddings.size(model) > stored and embeddings.only_claims_a_tie(model):
        needed = embeddings.size(model)
        raise UserError(
            f"the added tokens need {needed} embedding rows, but {source.base.name} has {stored}. To open "
            "such an adapter peft would resize it, which ruins this model's head. Add fewer tokens, or tune it in full."
        )
