"""The model in training, as trainers, evaluations and hooks ask it for answers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from tunerhub import console, owned
from tunerhub.data import images
from tunerhub.data.examples import Example
from tunerhub.distributed import ranks
from tunerhub.engines.snapshot import Snapshot
from tunerhub.errors import RunError, UserError
from tunerhub.generation import stopping
from tunerhub.generation.limits import Limits
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.models.placement import autocast
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.runs.folder import RunFolder
from tunerhub.training.executor import Executor
from tunerhub.training.gathering import save_from_parts
from tunerhub.training.signals import Signals
from tunerhub.tuners.base import Tuner


class LivePolicy:
    """A `Policy`."""

    work_dir: Path
    _tuner: Tuner
    _signals: Signals

    def __init__(self, executor: Executor, preprocessor: Preprocessor, start: Snapshot | None = None) -> None:
        self.executor, self.preprocessor, self.seed = executor, preprocessor, executor.options.seed
        self._start = start
        self._sampler: Sampler | None = None

    def begin(self, work_dir: Path, tuner: Tuner, signals: Signals) -> None:
        """Called at each start of a run, which only then has a folder."""
        self.work_dir, self._tuner, self._signals = work_dir, tuner, signals

    @property
    def stop_ids(self) -> list[int]:
        return stopping.stop_ids(self.executor.model)

    def is_stopping(self) -> bool:
        return self._signals.received is not None

    def save_adapter(self, folder: Path) -> None:
        engine, model = self.executor.engine, self.executor.model

        def save() -> None:
            with owned.replacing(folder) as partial:
                self._tuner.save(model, partial)

        if engine.holds_masters:
            save_from_parts(engine, self._tuner.saved(model), RunFolder(self.work_dir).gathered, save)
        else:
            ranks.on_main(save)

    @contextmanager
    def sampler(self) -> Iterator[Sampler]:
        """For the weights as they are now. It proves itself once, and holds its cache only within the block."""
        executor, engine = self.executor, self.executor.engine
        limits = Limits.of(executor.model, engine.device)
        # Where training had to make its passes small, there is little room here too.
        limits = replace(limits, pass_tokens=min(limits.pass_tokens, max(1, executor.planner.agreed_budget.most // 4)))
        sampler = self._sampler or Sampler(
            executor.model,
            self.preprocessor.tokenizer,
            executor.planner.path,
            limits,
            engine.call,
            engine.lockstep,
            executor.vision,
        )
        self._sampler = None  # One that fails is not used again.
        sampler.reset(limits)
        # Autocast keeps its casts of the weights until it ends. Of sharded weights those would be whole copies.
        with nullcontext() if engine.lockstep else autocast(engine.device, engine.dtype):
            yield sampler
        sampler.reset(limits)
        self._sampler = sampler

    def generate(self, samples: Sequence[Sample]) -> None:
        """A rank takes a run of neighbours, which keeps the samples of a prompt together."""
        start, end = (len(samples) * rank // ranks.size() for rank in (ranks.rank(), ranks.rank() + 1))
        own = samples[start:end]
        by_length = sorted(own, key=lambda sample: len(sample.prompt.ids))
        with self.sampler() as sampler, console.counting(f"generating {len(samples):,} answers") as show:
            if self.executor.engine.lockstep:
                ids, decoder, shown = samples[0].prompt
                filler = Prompt(images.text_ids(np.array(ids), shown)[:2].tolist(), decoder)
                ended = _in_lockstep(sampler, by_length, filler)
            else:
                ended = sampler.as_completed(by_length)
            for count, _ in enumerate(ended, 1):
                show(count * ranks.size())
        parts = ranks.gather([(sample.ids, sample.end, sample.error) for sample in own])
        for sample, result in zip(samples, (result for part in parts for result in part), strict=True):
            sample.ids, sample.end, sample.error = result

    def score(self, examples: Sequence[Example], temperature: float = 1.0) -> list[Tensor]:
        return self.executor.log_probs(examples, temperature)

    def as_it_began(self) -> AbstractContextManager[None]:
        if self._start is None:
            raise RunError("the trainer asks for the model as the run began, but doesn't set `keeps_start`.")
        return self._start.in_place()


def _in_lockstep(sampler: Sampler, samples: Collection[Sample], filler: Prompt) -> Iterator[Sample]:
    """A rank that is done goes on with a filler, since the others need its part of the weights."""
    for sample in samples:
        try:
            sampler.add(sample)
        except UserError as error:
            sample.fail(str(error))
    while any(ranks.gather(sampler.is_busy)):
        if sampler.is_busy:
            yield from sampler.step()
        else:
            sampler.add(Sample(filler, Decoding(1)))
            sampler.step()
