"""Asking a run's rewards, and holding them to their contract."""

import copy
import numbers
import os
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from tunerhub import console
from tunerhub.config.schema import Choice
from tunerhub.data.rows import column_key
from tunerhub.data.store import Examples
from tunerhub.errors import RowError, RunError, Stopped, UserError, brief, cause, some
from tunerhub.preprocessors import cells
from tunerhub.rewards.base import Completion, Reward
from tunerhub.rewards.completions import unanswered

Verdict = dict[str, float | None]
"""What each reward, by its key, gives a sample."""

_LARGEST = torch.finfo(torch.float32).max  # Advantages are kept in fp32.
_TUNERHUB = f"{Path(__file__).parent.parent}{os.sep}"
_LIBRARIES = (_TUNERHUB, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class _Fault(Exception):
    """The end of a sentence that starts with the reward."""

    def __init__(self, message: str, sample: Completion | None = None) -> None:
        super().__init__(message)
        self.sample = sample


class Judge:
    def __init__(self, rewards: Mapping[str, Choice]) -> None:
        self.rewards: dict[str, Reward] = {key: _before_run(key, choice.build) for key, choice in rewards.items()}
        self.total_steps = self.steps_per_epoch = 1
        self._columns: dict[str, str] = {}
        """Of all rows, by their keys."""

    def check(self, rows: Examples) -> None:
        """Refuse a reward that can judge no row, and a row that no reward can judge. It reads each row once."""
        checking = {key: reward for key, reward in self.rewards.items() if type(reward).check is not Reward.check}
        names: dict[str, None] = {}
        refused: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        unjudged = ""
        with redirect_stdout(sys.stderr):
            for index in range(len(rows)):
                sample = unanswered(rows, index)
                names |= dict.fromkeys(sample.row)
                problems = {key: _problem(key, reward, sample) for key, reward in checking.items()}
                problems = {key: problem for key, problem in problems.items() if problem}
                refused.update(problems.keys())
                firsts = problems | firsts
                if len(problems) == len(self.rewards):
                    unjudged = unjudged or next(iter(problems.values()))
            self._columns = {column_key(name): name for name in names}
            for key, reward in self.rewards.items():
                _before_run(key, reward.check_columns, list(names))
        for key, count in refused.items():
            if count == len(rows):
                raise UserError(f"{firsts[key]}.")
        if unjudged:
            raise _unjudged(unjudged)
        for key, count in refused.items():
            console.warn(f"{firsts[key]}. It does not apply to {count:,} of the {len(rows):,} rows.")

    def check_judged(self, rows: Examples) -> None:
        """Refuse only a row that no reward can judge. For rows that are a part of the data."""
        with redirect_stdout(sys.stderr):
            for index in range(len(rows)):
                sample = unanswered(rows, index)
                problems = [_problem(key, reward, sample) for key, reward in self.rewards.items()]
                if all(problems):
                    raise _unjudged(problems[0])

    def load(self) -> None:
        for key, reward in self.rewards.items():
            _before_run(key, reward.load)

    def weight_bytes(self, device: torch.device) -> int:
        return sum(_before_run(key, reward.weight_bytes, device) for key, reward in self.rewards.items())

    def verdicts(self, samples: Sequence[Completion]) -> list[Verdict]:
        """Raises `RunError`, with the reward's key and the row."""
        samples = [self._in_run(sample) for sample in samples]
        by_reward = {}
        for key, reward in self.rewards.items():
            try:
                by_reward[key] = _scores(reward, samples)
            except _Fault as fault:
                raise RunError(_located(key, reward, samples, fault)) from fault.__cause__
        return [{key: values[number] for key, values in by_reward.items()} for number in range(len(samples))]

    def total(self, verdict: Verdict) -> float | None:
        """None if no reward applies."""
        terms = [self.rewards[key].options.weight * value for key, value in verdict.items() if value is not None]
        return sum(terms) if terms else None

    def _in_run(self, sample: Completion) -> Completion:
        """With the same columns whichever rows share its batch."""
        own = set(map(column_key, sample.row))
        row = sample.row | {name: None for key, name in self._columns.items() if key not in own}
        return replace(sample, row=row, total_steps=self.total_steps, steps_per_epoch=self.steps_per_epoch)


def _unjudged(problem: str) -> UserError:
    return UserError(f"{problem}. No other reward judges it. Fill it in, or remove the row.")


def _before_run(key: str, call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except (RowError, Stopped):
        raise
    except UserError as error:
        raise UserError(f"trainer.rewards.{key}: {error}") from error
    except (Exception, SystemExit) as error:
        place = "".join(f"{given.place}: " for given in arguments if isinstance(given, Completion))
        raise UserError(f"{place}the reward {key!r} {_raised(error)}.") from error


def _problem(key: str, reward: Reward, sample: Completion) -> str:
    try:
        _before_run(key, reward.check, sample)
    except RowError as error:
        return f"{sample.place}: the reward {key!r} can't judge the row: {str(error).rstrip('.')}"
    return ""


def _scores(reward: Reward, samples: Sequence[Completion]) -> list[float | None]:
    """The reward gets copies, so whatever it does to them stays with it."""
    with _running():
        given = cells.as_python(reward.score([copy.deepcopy(sample) for sample in samples]))
        values = list(given) if isinstance(given, Sequence | Iterator) and not isinstance(given, str | bytes) else None
    if values is None:
        raise _Fault(f"returned {brief(given)}, not a list with a value for each sample")
    if len(values) != len(samples):
        raise _Fault(f"returned {len(values):,} values for {len(samples):,} samples")
    return [_number(value, sample) for value, sample in zip(values, samples, strict=True)]


@contextmanager
def _running() -> Iterator[None]:
    """A reward may print, or turn torch's gradients off for a model of its own."""
    try:
        with redirect_stdout(sys.stderr), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    except (KeyboardInterrupt, Stopped):
        raise
    except BaseException as error:  # Such as SystemExit, or asyncio's CancelledError.
        raise _Fault(_raised(error)) from error


def _number(given: Any, sample: Completion) -> float | None:
    value = cells.as_python(given)
    if hasattr(given, "tolist") and isinstance(value, list) and len(value) == 1:  # A tensor of one element.
        [value] = value
    if value is None:
        return None
    with suppress(OverflowError, ValueError):  # A huge integer, or Decimal's signalling NaN.
        if isinstance(value, numbers.Real | Decimal) and abs(float(value)) <= _LARGEST:  # Which NaN is not.
            return float(value)
    raise _Fault(f"returned {brief(value)} for the sample {brief(sample.text)}, not a finite number or None", sample)


def _located(key: str, reward: Reward, samples: Sequence[Completion], fault: _Fault) -> str:
    """A failure of the whole batch doesn't name its row, so each row's samples are tried again by themselves."""
    groups = [list(group) for _, group in groupby(samples, lambda sample: sample.place)]
    if fault.sample or len(groups) == 1:
        return _sentence(key, fault.sample or samples[0], fault)
    for group in groups:
        try:
            _scores(reward, group)
        except _Fault as again:
            # A wrong count is told as it was for the batch. Another kind of failure comes of the smaller batch.
            if type(again.__cause__) is type(fault.__cause__) and not again.sample:
                return _sentence(key, group[0], again if again.__cause__ else fault)
    places = some([group[0].place for group in groups], 4)
    return f"the reward {key!r} {fault}. No single row makes it do so. The batch's rows: {places}."


def _sentence(key: str, sample: Completion, fault: _Fault) -> str:
    step = f"step {sample.step}: " if sample.step else ""
    return f"{step}{sample.place}: the reward {key!r} {str(fault).rstrip('.')}."


def _raised(error: BaseException) -> str:
    """With the innermost line of the user's own code, or else the outermost of the package that has the reward."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    packaged = [frame for frame in frames if "-packages" in frame.filename and _TUNERHUB not in frame.filename]
    where = [f" ({frame.filename}, line {frame.lineno})" for frame in own[-1:] or packaged[:1]]
    return f"raised {cause(error)}{''.join(where)}"
