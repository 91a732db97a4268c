"""Asking rewards as a run does, with no model."""

from support import merged_alone

from tunerhub import Completion
from tunerhub.config.layers import from_python
from tunerhub.rewards.judging import Judge


def judge(**rewards):
    settings = merged_alone([from_python("cfg", {"trainer": {"type": "grpo", "rewards": rewards}})]).root.build()
    return Judge(settings.trainer.options.rewards)


def sample(text, answer=None, row=None, **others):
    fields = {"ids": [*text.encode(), 0], "finished": True, "prompt": [{"role": "user", "content": "Why?"}]}
    return Completion(text, row=row or {}, answer=answer, **fields | others)


def scores(node, *samples):
    return [verdict["mine"] for verdict in judge(mine=node).verdicts(samples)]


def flags(model, data, *nodes):
    return ["--model", model, "--data", data, "--cfg", "trainer.type=grpo", *nodes]
