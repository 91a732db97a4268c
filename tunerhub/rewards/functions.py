"""A plain function as a reward, called with the keywords that TRL's GRPOTrainer gives its reward functions."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tunerhub import console
from tunerhub.data.rows import column_key
from tunerhub.errors import UserError, did_you_mean
from tunerhub.preprocessors import shapes
from tunerhub.rewards.base import Completion, Reward

Message = dict[str, Any]

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric", "samples")
# TRL doesn't pass them either. A function of `completion` would judge the row's own answer in place of the sample.
_WITHHELD = ("prompt", "completion")


class TrainerState(NamedTuple):
    global_step: int
    """The steps that have been made."""
    max_steps: int
    epoch: float


class _Character(str):
    """A character of a text, which also answers for the message at the same index."""

    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


class Text(str):
    """A string for a function that expects one, in which `text[0]["content"]` works for one that expects messages."""

    messages: list[Message]

    @classmethod
    def of(cls, messages: list[Message]) -> "Text":
        text = cls(messages[-1]["content"])
        text.messages = messages
        return text

    def __getitem__(self, index: Any) -> Any:
        if not (isinstance(index, int) and -len(self.messages) <= index < len(self.messages)):
            return super().__getitem__(index)
        character = _Character(super().__getitem__(index) if -len(self) <= index < len(self) else "")
        character.message = self.messages[index]
        return character


class FunctionReward(Reward):
    function: Callable[..., Any]

    def __init__(self, options: Reward.Options | None = None) -> None:
        super().__init__(options)
        # A torch module's own signature says nothing.
        parameters = inspect.signature(getattr(self.function, "forward", self.function)).parameters.values()
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._has_logged = False

    def check_columns(self, columns: Sequence[str]) -> None:
        passed = [name for name in columns if column_key(name) not in _WITHHELD]
        for parameter in self._named:
            name = parameter.name
            is_passed = name in KEYWORDS or column_key(name) in map(column_key, passed)
            if parameter.default is parameter.empty and not is_passed:
                problem = "is never passed" if name in _WITHHELD else "is no column of the rows"
                choices = [*passed, *KEYWORDS]
                hint = did_you_mean(name, choices) or f"It may take these: {', '.join(choices)}."
                raise UserError(f"the function needs {name!r}, which {problem}. {hint}")

    def score(self, samples: Sequence[Completion]) -> Sequence[float | None]:
        names = [parameter.name for parameter in self._named]
        given = self._columns(samples, names) | self._keywords(samples)
        if "samples" in names:
            given.setdefault("samples", list(samples))
        result = self.function(**{name: value for name, value in given.items() if self._takes_all or name in names})
        return _awaited(result) if inspect.isawaitable(result) else result

    def _columns(self, samples: Sequence[Completion], asked: list[str]) -> dict[str, Any]:
        """Each under its own name, in lower case, and as the function spells it."""
        own = dict.fromkeys(name for sample in samples for name in sample.row if column_key(name) not in _WITHHELD)
        keys = dict.fromkeys(map(column_key, own))
        names = [*own, *keys, *(name for name in asked if column_key(name) in keys)]
        return {name: [sample.column(name) for sample in samples] for name in dict.fromkeys(names)}

    def _keywords(self, samples: Sequence[Completion]) -> dict[str, Any]:
        prompts, completions = [], []
        for sample in samples:
            wrap: Callable[[list[Message]], object] = list if _has_messages(sample) else Text.of
            prompts.append(wrap(sample.prompt))
            completions.append(wrap([{"role": "assistant", "content": sample.text}]))
        first = samples[0]
        made = max(0, first.step - 1)
        return {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [sample.ids for sample in samples],
            "trainer_state": TrainerState(made, first.total_steps, made / first.steps_per_epoch),
            "log_extra": self._log,
            "log_metric": self._log,
        }

    def _log(self, *arguments: object, **keywords: object) -> None:
        if not self._has_logged:
            console.note("what a reward passes to log_metric or log_extra is not recorded.")
        self._has_logged = True


def as_reward(function: Callable[..., Any]) -> type[Reward]:
    name = getattr(function, "__name__", type(function).__name__)
    return type(name, (FunctionReward,), {"function": staticmethod(function), "__doc__": function.__doc__})


def _has_messages(sample: Completion) -> bool:
    """Whether the row has its prompt as messages, rather than as a text."""
    if any(sample.column(name) is not None for name in shapes.MESSAGES):
        return True
    return any(shapes.is_messages(sample.column(name)) for name in shapes.PROMPTS)


@functools.cache
def _event_loop() -> tuple[ThreadPoolExecutor, asyncio.AbstractEventLoop]:
    """One for all calls, since a client is bound to its loop. In a thread, since a notebook runs a loop of its own."""
    return ThreadPoolExecutor(1), asyncio.new_event_loop()


def _awaited(result: Awaitable[Any]) -> Any:
    thread, loop = _event_loop()
    return thread.submit(loop.run_until_complete, result).result()
