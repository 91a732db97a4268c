"""Opening what a job names. train, preview, plan, eval, chat and export all get their parts here."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from tunerhub.build.job import Job
from tunerhub.build.trainer_choice import check_examples, trainer_class
from tunerhub.config.schema import TrainOptions
from tunerhub.data.packs import Packer
from tunerhub.data.sampler import Sampler
from tunerhub.data.store import Examples
from tunerhub.distributed import agreement
from tunerhub.engines.base import Engine
from tunerhub.engines.footprint import footprint
from tunerhub.errors import UserError
from tunerhub.export.model_folder import ModelWriter
from tunerhub.forward.readout import LOG_PROBS, Readout
from tunerhub.generation import stopping
from tunerhub.hub import PROCESSOR_FILES
from tunerhub.models import classifier, overflow, parts, quantised
from tunerhub.models.family import check_length, length_limit, needed_plugin
from tunerhub.models.labels import Labels
from tunerhub.models.placement import Placement, choose_dtype
from tunerhub.models.processor import Processor
from tunerhub.optim.optimizers import Optimizer
from tunerhub.preprocessors import pipeline, unshown
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.trainers.base import Trainer
from tunerhub.training.executor import Executor
from tunerhub.tuners.base import Tuner


class Builder:
    """Making one reads the model's config and its tokenizer. Only `load_model` reads weights."""

    def __init__(self, job: Job) -> None:
        if job.source is None:
            raise UserError("there is data but no model. Name one with --model, or as model.name.")
        if job.objects.tokenizer is None and not job.source.tokenizer.name:
            raise UserError("a model that is passed as an object needs a tokenizer too.")
        if job.objects.model is not None and job.settings.model.config_overrides:
            raise UserError("model.config_overrides can't change a model that is passed as an object. Pass its name.")
        self.job, self.settings, self.source, self.family = job, job.settings, job.source, job.family
        model, tokenizer = job.objects.model, job.objects.tokenizer
        self.model_config: Any = self.family.load_config(self.source) if model is None else model.config
        self.tokenizer: Any = self.family.load_tokenizer(self.source) if tokenizer is None else tokenizer
        self.length_limit = length_limit(self.model_config, self.tokenizer)
        self.classifies = trainer_class(self.settings).reads == "texts"
        """Whether the model has, or is to get, a head that scores whole texts."""
        self.labels = self.source.labels()
        """Those of the head as it is stored. A run's own are in its `Data`."""

    @cached_property
    def tuner(self) -> Tuner:
        return self.settings.tuner.build()

    @cached_property
    def trainer(self) -> Trainer:
        return self.settings.trainer.build()

    @cached_property
    def processor(self) -> Processor | None:
        """None for a model that reads only text."""
        if self.classifies or not parts.sees(self.model_config):
            return None
        paths = (self.source.processor_folder() / name for name in PROCESSOR_FILES)
        files = {path.name: path.read_bytes() for path in paths if path.is_file()}

        def load() -> Any:
            return self.family.load_processor(self.source, self.model_config, copy.deepcopy(self.tokenizer))

        return Processor(load, files, getattr(self.settings.preprocessor.options, "max_pixels", None))

    @cached_property
    def pack_length(self) -> int | None:
        """None without packs, and for auto if the sequence length is unlimited."""
        length = self.settings.train.pack_length
        if length == "auto":
            length = getattr(self.settings.preprocessor.options, "sequence_length", "auto")
        return self.length_limit if length == "auto" else length

    def precision_on(self, device: torch.device) -> torch.dtype:
        return choose_dtype(self.settings.model.dtype, device, self.model_config.to_dict())

    def build_encoder(self, base_stop_ids: Sequence[int]) -> DataEncoder:
        """The preprocessor and its plugins, which may change the tokenizer."""
        padding = self.tokenizer.pad_token_id
        encoder = pipeline.build_encoder(
            self.settings,
            self.tokenizer,
            self.model_config,
            self.length_limit,
            base_stop_ids,
            self.trainer.reads,
            self.processor,
        )
        if self.classifies and not parts.is_encoder(self.model_config):
            classifier.settle_padding(self.model_config, self.tokenizer, self.tokenizer.pad_token_id != padding)
        return encoder

    def training_data(self, validated_on: str | None = None, has_begun: bool = False) -> pipeline.Data:
        """`validated_on` is the fingerprint of the validation examples, in a run that has begun."""
        objects = self.job.objects
        if objects.train_rows is None and not self.settings.dataset.train:
            raise UserError("there is a model but no training data. Name it with --data, or as dataset.train.")
        if self.classifies:
            classifier.check_has_class(self.model_config, self.source.base.name)
        known_ends = [] if self.classifies else stopping.base_stop_ids(self.source, self.tokenizer, objects.model)
        is_adapter = getattr(self.settings.tuner.component, "continues_adapters", False)
        encoder = self.build_encoder(known_ends if is_adapter else ())
        data = pipeline.prepare(self.settings, encoder, objects.train_rows, objects.val_rows, validated_on)
        for examples in data.sets:
            check_examples(self.settings, examples)
        if not has_begun:  # Its examples can't change any more.
            unshown.check(data.stats, any(rows.has_images for rows in data.sets), self.settings.dataset.max_dropped)
        vision = getattr(self.settings.tuner.options, "vision", "frozen")
        if vision != "frozen" and not data.train.has_images:
            raise UserError(f"tuner.vision = {vision!r}, but no training row has an image to learn from.")
        if self.classifies:
            return replace(data, labels=self._choose_labels(data))
        if len(data.stats.stop_ids) == 1 and data.stats.stop_ids.isdisjoint(known_ends):
            data.preprocessor.adopt_end_token(*data.stats.stop_ids)
        return data

    def packer_of(self, data: pipeline.Data) -> Packer | None:
        if not self.settings.train.pack_length:
            return None
        if not self.pack_length:
            raise UserError(
                "train.pack_length = 'auto' is the sequence length, but the model states no limit. Set "
                "preprocessor.sequence_length."
            )
        if data.train.are_unanswered.any():
            raise UserError(
                f"train.pack_length needs the examples' lengths, but trainer.type = {self.settings.trainer.name!r} "
                f"takes {data.train.place(int(data.train.are_unanswered.argmax()))} as a prompt, whose answers are "
                "yet to be sampled. Set train.pack_length to null."
            )
        packer = Packer(self.pack_length, self.trainer.pack_multiple)
        packer.check(data.train)
        return packer

    def sampler_of(self, data: pipeline.Data) -> Sampler:
        options, packer = self.settings.train, self.packer_of(data)
        packs = packer.pack(data.train, mixed=options.shuffle) if packer else None
        return Sampler(options, len(data.train), self.trainer.updates_per_batch, packs)

    def at_their_largest(self, trainer: Trainer, data: Sequence[Examples]) -> tuple[TrainOptions, list[Examples]]:
        """What memory is planned for: as many and as long examples as the trainer may make of the rows."""
        options = self.settings.train
        batch_size = options.batch_size * trainer.examples_per_row
        options = options.model_copy(update={"batch_size": batch_size, "pack_length": self.pack_length})
        return options, [rows.with_room(trainer.new_tokens(rows), self.length_limit) for rows in data]

    def load_model(
        self,
        engine: Engine,
        place: Callable[[Placement], Placement],
        tune: Callable[[Any], Any],
        sample: Sequence[int],
        seed: int | None = None,
    ) -> Any:
        """The base, loaded as `place` says and then given to `tune`. If it overflows on the sample, again in fp32."""

        def load_in(dtype: torch.dtype) -> Any:
            engine.compute_in(dtype)
            if seed is not None:
                torch.manual_seed(seed)
            model = self._base_model(engine, place)
            quantised.protect_four_bits(model)
            return tune(model).eval()

        may_widen = self.settings.model.dtype == "auto" and self.job.objects.model is None
        return overflow.loaded_without(load_in, engine.dtype, sample, engine.running_as_loaded, may_widen)

    def build_executor(
        self,
        engine: Engine,
        model: Any,
        trainer: Trainer,
        data: Sequence[Examples],
        optimizer: Optimizer | None = None,
        readout: Readout = LOG_PROBS,
        processor: Processor | None = None,
    ) -> Executor:
        """With no optimizer, it only scores. `processor` is the one that encoded the data, if that is another's."""
        options, data = self.at_their_largest(trainer, data)
        check_length(model, self.length_limit, max(examples.longest for examples in data))
        reserved = None
        if optimizer:
            engine.prepare(model, self.tuner, optimizer, options.max_grad_norm)
            reserved = footprint(model, optimizer, engine.sharding, engine.dtype).to_come
        return Executor(engine, model, trainer, options, data, reserved, readout, processor or self.processor)

    def needed_plugin(self, as_adapter: bool) -> str | None:
        return needed_plugin(self.family, self.source, self.model_config, self.tokenizer, as_adapter)

    def build_writer(self, model: Any, preprocessor: Preprocessor, tuner: Tuner) -> ModelWriter:
        plugin = self.needed_plugin(as_adapter=tuner.continues_adapters)
        return ModelWriter(model, preprocessor, tuner, self.settings, self.job.description, self.source, plugin)

    def _choose_labels(self, data: pipeline.Data) -> Labels:
        stored = self.labels
        labels = self.trainer.choose_labels(data, stored)
        if self.job.objects.model is not None and not (stored and len(stored.names) == len(labels.names)):
            raise UserError(
                "a model that is passed as an object keeps its head, so it must be an "
                f"AutoModelForSequenceClassification with num_labels={len(labels.names)}. Or pass its name."
            )
        if self.source.adapter and stored and not labels.can_use_head_of(stored):
            raise UserError(
                f"{self.source.adapter.name} is an adapter whose head is for other labels than the data's. To give it "
                "a new head, merge it first, with `tunerhub export --merge`."
            )
        classifier.configure(self.model_config, labels)
        self.trainer.use_labels(labels)
        return labels

    def _base_model(self, engine: Engine, place: Callable[[Placement], Placement]) -> Any:
        model = self.job.objects.model
        if model is None:
            load = partial(self.family.load_model, self.source, self.model_config)
            return engine.load_model(load, place(Placement(engine.device, engine.dtype)), self.model_config)
        if not (getattr(model, "is_quantized", False) or hasattr(model, "hf_device_map")):
            model.to(engine.device)
        agreement.check_same_weights(model)
        return model
