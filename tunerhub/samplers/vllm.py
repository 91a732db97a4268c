"""Sampling on a vLLM server."""

import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import numpy as np
import torch
from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)

from tunerhub import disk, owned
from tunerhub.component import MaybePath
from tunerhub.config.schema import Settings
from tunerhub.data.examples import IGNORE, Example
from tunerhub.distributed import ranks
from tunerhub.errors import RunError, UserError, brief
from tunerhub.generation.samples import Sample
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.preprocessors.pipeline import Data
from tunerhub.samplers import vllm_checks
from tunerhub.samplers.base import RolloutSampler
from tunerhub.samplers.policy import Policy
from tunerhub.samplers.vllm_server import Failure, Server
from tunerhub.textfile import read_json_object, read_text

_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)
# The server fills in whatever a request leaves out, from the model's generation_config.json. That goes for its end
# tokens too, which `ignore_eos` turns off.
_PLAIN = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_ALWAYS = _PLAIN | {"watermarking": False, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}


class _LogProbs(BaseModel):
    token_logprobs: list[Annotated[float, Field(gt=-9999, le=1e-3)]]
    """vLLM writes -9999 for a probability of 0."""


class _Choice(BaseModel):
    finish_reason: Literal["stop", "length"]
    prompt_token_ids: list[int]
    token_ids: list[NonNegativeInt] = Field(min_length=1)
    logprobs: _LogProbs


class _Reply(BaseModel):
    choices: tuple[_Choice]


class Vllm(RolloutSampler):
    """A vLLM server with the same base model, which is sent the adapter before each sampling."""

    class Options(RolloutSampler.Options):
        url: str
        """The server's address, such as http://gpu-2:8000."""
        api_key: SecretStr | None = None
        """The server's key. By default, the variable VLLM_API_KEY."""
        folder: Annotated[str | None, MaybePath()] = None
        """Where adapters are written for the server to read. By default, the run's folder."""
        server_folder: Annotated[str, Field(pattern="^/")] | None = None
        """That folder's absolute path on the server, if it differs there."""
        concurrency: PositiveInt = 256
        """The most requests at once. Each sample is one."""
        timeout: PositiveFloat = 600.0
        """The seconds that a request may take."""
        retries: NonNegativeInt = 8
        """How often a request is made again, after pauses that grow from 1 to 60 seconds."""
        max_gap: PositiveFloat | None = None
        """The most that its log-probabilities may differ from ours, on average. By default 0.1, or 0.6 for qlora."""

        @model_validator(mode="after")  # An error of the field itself would show its value.
        def _has_plain_url(self) -> Self:
            if not _URL.fullmatch(self.url) or urlsplit(self.url).port == 0:  # Reading the port checks its range.
                raise ValueError("url must be like http://host:8000, with no user or query. Put a key in VLLM_API_KEY.")
            return self

    options: Options
    _usual_gap = 0.1
    _has_agreed = False

    def check(self, settings: Settings, data: Data) -> None:
        vllm_checks.check_settings(settings, data)
        ranks.on_main(lambda: vllm_checks.check_server(self._server(timeout=60), settings, data))
        if hasattr(settings.tuner.options, "bits"):  # The server's base is not quantised as ours is.
            self._usual_gap = 0.6

    def draw(self, samples: Sequence[Sample], policy: Policy) -> None:
        try:
            adapter = ranks.on_main(lambda: self._new_adapter(policy.work_dir))
            policy.save_adapter(adapter)
            results = ranks.on_main(lambda: self._sampled(samples, adapter, policy))
        finally:
            if ranks.is_main():
                with suppress(RunError, UserError, OSError):  # The next sampling tries again.
                    self._remove_adapters(policy.work_dir)
        for sample, result in zip(samples, results, strict=True):
            sample.ids, sample.log_probs = result
            sample.end = "stop" if sample.ids[-1] in policy.stop_ids else "length"
        self._compare(samples, policy)

    def _server(self, timeout: float = np.inf) -> Server:
        options = self.options
        key = (options.api_key.get_secret_value() if options.api_key else os.environ.get("VLLM_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError("trainer.sampler.api_key or VLLM_API_KEY has a character that HTTP can't send.")
        return Server(options.url, key, min(timeout, options.timeout), options.retries)

    def _new_adapter(self, work_dir: Path) -> Path:
        """The name is new each time: vLLM's prefix cache would give new weights the old ones' keys and values."""
        name = f"tunerhub-{uuid.uuid4().hex}"
        folder = Path(self.options.folder or work_dir).expanduser().absolute()
        disk.write_text(work_dir / f".{name}.vllm", str(folder))  # By this a resumed run knows what is its own.
        return folder / name

    def _remove_adapters(self, work_dir: Path) -> None:
        """This sampling's, and any that a kill or a silent server has left."""
        for note in work_dir.glob(".tunerhub-*.vllm"):
            folder, name = Path(read_text(note)), note.stem[1:]
            owned.clear_leftovers(folder, [name])
            if (folder / name).exists():
                owned.remove(folder / name)
            try:
                self._server(timeout=3).ask("unload_lora_adapter", {"lora_name": name})
            except Failure as error:
                if error.status != 404:
                    continue
            note.unlink()

    def _sampled(self, samples: Sequence[Sample], adapter: Path, policy: Policy) -> list[tuple[list[int], list[float]]]:
        if read_json_object(adapter / ADAPTER_CONFIG).get("trainable_token_indices"):  # Some show only in the weights.
            raise vllm_checks.cannot_take("trained embedding rows, which vLLM can't load")
        server, results = self._server(), {}

        def complete(sample: Sample) -> None:
            try:
                results[sample] = _complete(server, adapter.name, sample, policy)
            except Failure as error:
                if error.status == 404:  # It has restarted, and forgotten the adapter.
                    self._load(server, adapter)
                    error.may_pass = True
                raise

        for jobs in ([partial(self._load, server, adapter)], [partial(complete, sample) for sample in samples]):
            server.all_of(jobs, self.options.concurrency, policy.is_stopping)
        return [results[sample] for sample in samples]

    def _load(self, server: Server, adapter: Path) -> None:
        folder = self.options.server_folder
        path = f"{folder.rstrip('/')}/{adapter.name}" if folder else str(adapter)
        try:
            server.ask("load_lora_adapter", {"lora_name": adapter.name, "lora_path": path})
        except Failure as error:
            if error.status == 400 and "already been loaded" in str(error):
                return  # By an attempt whose reply was lost, or for another sample.
            if error.status == 404:
                hint = "It must see trainer.sampler.folder, and trainer.sampler.server_folder says where."
                error.args = (f"{error} {hint}",)
            error.may_pass &= error.status != 500  # That is how vLLM refuses an adapter.
            raise

    def _compare(self, samples: Sequence[Sample], policy: Policy) -> None:
        """At every sampling, since a new adapter changes nothing yet, and so can't show that it is ignored."""
        most = self.options.max_gap or self._usual_gap
        for some in (samples[::8], samples) if self._has_agreed else (samples,):
            examples = [Example(each.tokens, [IGNORE] * len(each.prompt.ids) + each.ids) for each in some]
            ours = torch.cat(policy.score(examples, samples[0].decoding.temperature))
            gap = float((ours - torch.tensor([value for each in some for value in each.log_probs or ()])).abs().mean())
            if gap <= most:
                self._has_agreed = True
                return
        failure = self._server().failure(
            f"gives log-probabilities that differ from the model's by {gap:.3g} on average, more than "
            f"trainer.sampler.max_gap = {most:g}. It has another base model, or ignores the adapter or a part "
            "of it. If you know that it only rounds differently, raise that limit."
        )
        raise ranks.on_all(failure)


def _complete(server: Server, model: str, sample: Sample, policy: Policy) -> tuple[list[int], list[float]]:
    prompt, stops = list(sample.prompt.ids), policy.stop_ids
    room = vllm_checks.room(len(prompt), sample.decoding.max_new_tokens, policy.preprocessor)
    [seed] = np.random.SeedSequence(sample.seed).generate_state(1, np.uint64)
    request = {"model": model, "prompt": prompt, "max_tokens": room, "stop_token_ids": stops}
    request |= {"temperature": sample.decoding.temperature, "seed": int(seed) >> 1}  # vLLM's is a signed number.
    try:
        [choice] = _Reply.model_validate_json(server.ask("completions", _ALWAYS | request)).choices
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "it"
        what = "missing" if problem["type"] == "missing" else f"{brief(problem['input'], 60)} ({problem['msg']})"
        raise server.failure(f"sent a reply that can't be used: {place} is {what}.") from None
    ids, log_probs = choice.token_ids, choice.logprobs.token_logprobs
    vocabulary = policy.preprocessor.model_config.get_text_config().vocab_size
    faults = {
        "answers another prompt than it was sent": choice.prompt_token_ids != prompt,
        f"has {len(ids)} tokens, but {len(log_probs)} log-probabilities": len(ids) != len(log_probs),
        f"has the token {max(ids)}, but the model has only {vocabulary}": max(ids) >= vocabulary,
        f"goes on after a stop token or the limit of {room} tokens": len(ids) > room or set(ids[:-1]) & set(stops),
        f"ends after {len(ids)} of {room} tokens with no stop token": len(ids) < room and ids[-1] not in stops,
    }
    for fault, holds in faults.items():
        if holds:
            raise server.failure(f"sent a sample that {fault}.")
    return ids, log_probs
