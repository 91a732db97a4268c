"""Exporting the model at the end of a run."""

from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import PositiveFloat, field_validator, model_validator

from tunerhub import console
from tunerhub.commands import export
from tunerhub.component import MaybePath
from tunerhub.config.layers import Trust, from_python
from tunerhub.config.schema import Settings
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, UserError, suggest
from tunerhub.export import gguf
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training.hook import Hook
from tunerhub.training.run import Run


class Exporting(Hook):
    """Do what `tunerhub export` does, once the run has finished."""

    class Options(Hook.Options):
        to: Annotated[str | None, MaybePath()] = None
        """The folder to write; null is export/ in the run's folder, which follows model/ if the run is made longer."""
        merge: bool = False
        """Fold an adapter into its base."""
        dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
        """The precision of a whole model; auto is what `model.dtype` comes to, or fp32 if that would lose training."""
        format: Literal["safetensors", "gguf"] = "safetensors"
        """gguf is for llama.cpp and Ollama, and is always merged."""
        quantize: str | None = None
        """The type of a GGUF file, such as q8_0 or q4_k_m; null is f16, or f32 if that would lose training."""
        push: str | None = None
        """A repository to upload to, as owner/name or modelscope://owner/name. A trial with dataset.limit doesn't."""
        public: bool = False
        """Let everyone see that repository."""
        overwrite: bool = False
        """Replace an earlier export in the folder or the repository."""
        tolerance: PositiveFloat | None = None
        """The largest gap in logits that passes; null suits the precision."""

        @model_validator(mode="after")
        def _public_needs_push(self) -> Self:
            if self.public and not self.push:
                raise ValueError("public is for an upload, but push is not set.")
            return self

        @field_validator("quantize")
        @classmethod
        def _known_type(cls, name: str | None) -> str | None:
            if name and name.lower() not in gguf.TYPES:
                raise ValueError(f"is not a type of GGUF. {suggest(name, gguf.TYPES)}")
            return name and name.lower()

    options: Options

    def check(self, settings: Settings, data: Data) -> None:
        if self.options.dtype != "auto" and settings.tuner.build().continues_adapters and not self.options.merge:
            raise UserError("train.hooks.export.dtype is for a whole model. Set merge too.")
        if self.options.push and settings.dataset.limit:
            console.note(f"dataset.limit makes this a trial, so nothing is uploaded to {self.options.push}.")
        request = self._request(settings, Path(settings.train.work_dir or "runs/new").expanduser())

        def check_request() -> None:  # It returns nothing, since every rank would be sent the result.
            export.check_request(request, settings.hub)

        try:
            ranks.on_main(check_request)
        except UserError as error:
            raise UserError(f"train.hooks.export, whose options are named as these flags: {error}") from error

    def before_train(self, run: Run) -> None:
        export.FORMATS[self.options.format].check_model(run.model.config)

    def after_train(self, run: Run) -> None:
        if run.status == "finished" and run.is_main:
            self._export(run)

    def _request(self, settings: Settings, work_dir: Path) -> export.Request:
        options = self.options.model_dump()
        if settings.dataset.limit:
            options.update(push=None, public=False)
        to = Path(options.pop("to") or work_dir / "export").expanduser()
        return export.Request(str(work_dir), to, replaces_folder=self.options.to is None, **options)

    def _export(self, run: Run) -> None:
        request = self._request(run.settings, run.work_dir)
        # The devices still hold the model in training. Given no device map, the export puts no second one there.
        loading = {key: getattr(run.settings.model, key) for key in ("type", "dtype", "trust_remote_code")}
        nodes = {"hub": run.settings.hub, "model": loading, "train.device": str(run.engine.device)}
        try:
            with ranks.alone():
                result = export.export(request, [from_python("the run", nodes, Trust.LITERAL)])
        except (UserError, RunError, torch.OutOfMemoryError) as error:
            flags = ["--merge"] if request.merge else []
            flags += ["--format", request.format] if request.format != "safetensors" else []
            flags += ["--quantize", request.quantize] if request.quantize else []
            command = console.command_line("tunerhub", "export", request.model, "--to", str(request.to), *flags)
            raise RunError(f"the run finished, but not its export: {error} Try: {command}") from error
        places = f"{request.to} and {request.push}" if request.push else request.to
        console.say(f"exported {result.what} to {places}")
        console.say(result.check)
