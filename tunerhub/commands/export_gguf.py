"""Exporting for llama.cpp and Ollama."""

import gc
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tunerhub import console, libraries
from tunerhub.build.saved_model import SavedModel
from tunerhub.commands import export_weights
from tunerhub.commands.export_format import Exported, Format, Request
from tunerhub.config.layers import Layer
from tunerhub.errors import RunError, UserError
from tunerhub.export import check, prompting
from tunerhub.export.card import Commands
from tunerhub.export.gguf import FILE, OWN_TYPES, template
from tunerhub.export.gguf.architectures import Network
from tunerhub.export.gguf.modelfile import Modelfile
from tunerhub.export.gguf.prompts import FileTokenizer
from tunerhub.export.gguf.vocabulary import Vocabulary
from tunerhub.models.parts import classifies
from tunerhub.preprocessors import samples
from tunerhub.preprocessors.chat import Chat
from tunerhub.preprocessors.messages import Conversation
from tunerhub.preprocessors.renderer import shared_length

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_TOLERANCES = {"8": 0.08, "6": 0.15, "5": 0.3, "4": 0.5, "3": 0.7, "2": 0.9}
"""By the bits in a type's name."""
_AWKWARD = "It'S 1234567.89, isn't it?\n\n    if x:\t# naïve 猫 🦙\r\n  camelCase...  end"
_ADDED_TOKENS = 8


class Gguf(Format):
    """One file for llama.cpp, and a Modelfile for Ollama."""

    is_whole = True

    @classmethod
    def check_flags(cls, request: Request) -> None:
        if request.dtype != "auto":
            raise UserError("--dtype is not for --format gguf. Choose its type with --quantize.")
        libraries.require("gguf", "--format gguf")
        from tunerhub.export.gguf import writer

        if request.quantize and request.quantize not in OWN_TYPES:
            writer.llama_quantize(request.quantize)

    @classmethod
    def check_model(cls, config: Any) -> None:
        _network_of(config)

    def __init__(self, request: Request, saved: SavedModel, given: Sequence[Layer]) -> None:
        super().__init__(request, saved, given)
        if saved.has_seen_images:
            raise UserError(
                f"{request.model} was trained on images, but --format gguf writes no vision tower. Export it with "
                "--merge instead."
            )
        self.network = _network_of(saved.model_config)
        if getattr(saved.model_config, "quantization_config", None) and not saved.has_adapter:
            raise UserError(f"--format gguf can't write {request.model}, whose weights are stored quantised.")
        self.preprocessor = saved.prompter()
        self.renderer = template.for_llama_cpp(self.preprocessor)
        prompt = self.preprocessor.prompt_ids(prompting.PROBES[0])
        spoken = self.preprocessor.control_tokens.spoken
        self.vocabulary = Vocabulary(saved.tokenizer, prompt, bool(self.renderer), spoken)
        # Gemma 3's tokenizer has an image's token, for which its text models get a row only with an adapter.
        tokens = self.vocabulary.size
        self.size = tokens if saved.has_adapter else min(tokens, self.network.config.vocab_size)
        self._check_prompts()

    def write(self, folder: Path) -> Exported:
        with export_weights.placing(self.saved):
            kind, ready = self._ready()
            gap, tolerance = self._write_checked(folder / FILE, kind, ready)
        modelfile = self._write_modelfile(folder / "Modelfile", ready.trained.stop_ids)
        said = "Read back from the file, it has the trained model's prompt and stop tokens, and its logits differ by"
        use = [f"llama-server --model {FILE} --temp 0"]
        use += ["ollama create mine", "ollama run mine"] if modelfile.is_possible else []
        return Exported(
            f"a {'merged' if self.saved.has_adapter else 'whole'} model as GGUF in {kind}",
            f"{said} {gap:.2g} of their spread (at most {tolerance:g} passes).",
            gap,
            Commands("gguf", use),
            [*self.network.remarks(), *self.vocabulary.remarks(), *modelfile.remarks()],
        )

    def _ready(self) -> tuple[str, export_weights.Ready]:
        """The type to write, and the model. As in other exports, rounding may not undo the training."""
        kind, limit = self.request.quantize or "f16", self.network.context_length
        ready = export_weights.made_ready(self.saved, _FLOATS.get(kind, torch.float32), limit)
        if ready.lost and not self.request.quantize:
            console.note(f"{ready.lost}, so the model is written in f32.")
            del ready
            return "f32", export_weights.made_ready(self.saved, torch.float32, limit)
        if ready.lost and self.request.tolerance is None:
            raise RunError(
                f"{ready.lost}, so nothing was written. Leave out --quantize, or accept that with --tolerance."
            )
        return kind, ready

    def _write_checked(self, path: Path, kind: str, ready: export_weights.Ready) -> tuple[float, float]:
        """The gap in logits, and its limit."""
        from tunerhub.export.gguf import writer

        metadata = self._metadata(ready.trained.stop_ids)
        tolerance = self.request.tolerance or self._usual_tolerance(kind)
        if kind in OWN_TYPES:
            writer.write(path, ready.model, self.network, self.size, metadata, kind)
        else:
            unquantised = path.with_name("f16.gguf")
            writer.write(unquantised, ready.model, self.network, self.size, metadata, "f16")
            # The limit for a few bits is too wide to show a small fault in the writing.
            self._compare(unquantised, ready, self.request.tolerance or self._usual_tolerance("f16"))
            writer.quantize(unquantised, path, kind)
            unquantised.unlink()
        return self._compare(path, ready, tolerance), tolerance

    def _usual_tolerance(self, kind: str) -> float:
        rounding = export_weights.usual_tolerance(self.saved, _FLOATS.get(kind, torch.float32))
        return rounding if kind in _FLOATS else max(rounding, _TOLERANCES[kind.lstrip("iq")[0]])

    def _compare(self, path: Path, ready: export_weights.Ready, tolerance: float) -> float:
        from tunerhub.export.gguf.reader import File

        file = File.open(path)
        gc.collect()  # The gguf package makes several objects of each token.
        tokenizer = FileTokenizer(file.metadata)
        trained = check.Behaviour(ready.trained.logits, list(self._prompts.values()), ready.trained.stop_ids)
        prompts: list[list[int] | None] = [tokenizer.prompt_ids(self._asked[kind]) for kind in self._prompts]
        read = check.Behaviour(ready.probe.logits(file.model()), prompts, tokenizer.stop_ids())
        return check.compare(trained, read, tolerance, flag="--quantize")

    def _metadata(self, stop_ids: Collection[int]) -> dict[str, Any]:
        # There is no general.name, since llama.cpp changes its tokenizer for some words in that, such as phi3.
        return self.vocabulary.metadata(self.size, stop_ids) | template.metadata(self.renderer)

    def _check_prompts(self) -> None:
        tokenizer = FileTokenizer(self._metadata(stop_ids=()))
        for kind, expected in self._prompts.items():
            found = tokenizer.prompt_ids(self._asked[kind])
            if found != expected:
                at = shared_length(found, expected)
                theirs, ours = (
                    self.saved.tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (found, expected)
                )
                raise UserError(
                    f"--format gguf can't write this model's tokenizer and template for llama.cpp: in a prompt with "
                    f"{kind}, it would read {theirs} where training read {ours}."
                )

    @cached_property
    def _asked(self) -> dict[str, Conversation]:
        last = self.vocabulary.added(self.size)[-_ADDED_TOKENS:]
        texts = {"awkward text": _AWKWARD, "added tokens": f"See {', and'.join(last)}."}
        return samples.KINDS | {kind: Conversation([{"role": "user", "content": texts[kind]}]) for kind in texts}

    @cached_property
    def _prompts(self) -> dict[str, list[int]]:
        """The prompts of training, for each kind of conversation that the saved template writes."""
        preprocessor = self.preprocessor
        kinds = ["one question", "earlier turns", "awkward text"]
        if self.renderer:  # In plain text, training spells special tokens out.
            kinds.append("added tokens")
        prompts = {kind: preprocessor.prompt_ids(self._asked[kind].messages) for kind in kinds}
        if self.renderer and isinstance(preprocessor, Chat):
            prompts |= preprocessor.sample_prompts()
        return prompts

    def _write_modelfile(self, path: Path, stop_ids: set[int]) -> Modelfile:
        bos = self.saved.tokenizer.bos_token if self.vocabulary.adds_bos else ""
        modelfile = Modelfile(self.renderer, bos, self.network.architecture)
        if modelfile.is_possible:
            system = getattr(self.preprocessor.options, "system", None)
            stops = [self.vocabulary.tokens[index] for index in sorted(stop_ids)]
            path.write_text(modelfile.text(system, stops), "utf-8", newline="\n")
        return modelfile


def _network_of(config: Any) -> Network:
    if classifies(config):
        raise UserError("--format gguf is for models that write, but this one scores texts. Leave out --format.")
    return Network(config)
