"""Training, and the three functions of the Python API."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunerhub import quickstart
from tunerhub.build.facts import Objects
from tunerhub.build.implied import completed, user_layers, with_saved_config
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.build.run import RunPlan, build_run, plan_run
from tunerhub.config import editable
from tunerhub.config.editable import Config
from tunerhub.config.layers import Layer, Trust, from_python
from tunerhub.config.schema import Source
from tunerhub.distributed import ranks
from tunerhub.models.quiet import quiet_libraries
from tunerhub.runs import restarts, resuming
from tunerhub.runs.folder import RunFolder
from tunerhub.runs.saved import Result
from tunerhub.training import session

Name = str | os.PathLike[str]
Nodes = Mapping[str, Any]


class Training:
    """A run that is ready to start."""

    def __init__(self, plan: RunPlan, resume: bool) -> None:
        self._run = build_run(plan)
        self._resume = resume

    @property
    def model(self) -> Any:
        """The model with its tuner applied. After `train` it holds the saved weights, or under ZeRO-3 a part."""
        return self._run.model

    @property
    def tokenizer(self) -> Any:
        return self._run.tokenizer

    def answer(self, prompt: str, max_new_tokens: int = 64) -> str:
        """The model's greedy answer to a user's message, asked as in training."""
        with quiet_libraries():
            return self._run.answer(prompt, max_new_tokens)

    def train(self) -> Result:
        """Run to the end. Ctrl-C saves a checkpoint and raises KeyboardInterrupt; calling this again goes on."""
        run = self._run
        with ranks.together(), quiet_libraries():
            if not run.config.get("train.work_dir"):
                run.folder = RunFolder(ranks.on_main(lambda: RunFolder.unnamed(claim=True).path))
                run.config.settle("train.work_dir", str(run.folder.path), "auto")
            return session.execute(run, self._resume or run.status != "ready")


def load_config(*files: Name, cfg: Nodes | None = None) -> Config:
    """Merge config files and then `cfg`, a dict of nodes, over the defaults. The result may be edited before use."""
    given = user_layers([Path(file) for file in files], from_python("cfg", cfg or {}))
    with quiet_libraries():
        return Config(configure(peek(given), must_find=False).config.as_dict(), given)


def build_trainer(
    cfg: Config | Nodes | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    train_dataset: Any = None,
    val_dataset: Any = None,
    resume: bool = False,
) -> Training:
    """Load all that a run needs. An object takes the place of what the config names, and is changed in place."""
    given, objects = _inputs((), cfg, model, tokenizer, train_dataset, val_dataset, None)
    with ranks.together(), quiet_libraries():
        plan, resume = _plan(given, objects, resume)
        return Training(plan, resume)


def train(
    *files: Name,
    model: Any = None,
    data: Any = None,
    val_data: Any = None,
    work_dir: Name | None = None,
    cfg: Config | Nodes | None = None,
    tokenizer: Any = None,
    resume: bool = False,
) -> Result:
    """Do what `tunerhub train` does. `data` and `val_data` are names as in the config, or the rows themselves."""
    given, objects = _inputs(files, cfg, model, tokenizer, data, val_data, work_dir)
    result, _ = run_layers(given, objects, resume)
    return result


def run_layers(given: list[Layer], objects: Objects, resume: bool) -> tuple[Result, tuple[str, str] | None]:
    """The result, and for the quickstart the answers to its prompt before and after."""
    with ranks.together(), quiet_libraries():
        plan, resume = _plan(given, objects, resume)
        job = plan.builder.job
        finished = ranks.on_main(lambda: resuming.finished(plan.folder, plan.signature, job.config))
        if finished:
            return finished, None
        training = Training(plan, resume)
        is_quickstart = job.settings.dataset.train == [str(quickstart.DATA)] and objects.train_rows is None
        before = training.answer(quickstart.PROMPT, 48) if is_quickstart else ""
        result = training.train()
        answers = (before, training.answer(quickstart.PROMPT, 48)) if is_quickstart else None
        plan.engine.close()
        return result, answers


def _plan(given: list[Layer], objects: Objects, resume: bool) -> tuple[RunPlan, bool]:
    """Also whether the run resumes, as it does unasked when a launcher has restarted it."""
    asked = peek(given)
    resume = restarts.is_restart(asked.folder) or resume
    if objects.model is None and objects.train_rows is None and objects.val_rows is None:
        asked = completed(asked, resume)
    elif resume:
        asked = with_saved_config(asked)
    return plan_run(configure(asked, objects, resume=resume), resume), resume


def _inputs(
    files: Sequence[Name],
    cfg: Config | Nodes | None,
    model: Any,
    tokenizer: Any,
    data: Any,
    val_data: Any,
    work_dir: Name | None,
) -> tuple[list[Layer], Objects]:
    """Sort the arguments into names, which become a layer, and objects."""
    arguments = {"model.name": model, "model.tokenizer": tokenizer, "dataset.train": data, "dataset.val": val_data}
    named = {node: value for node, value in arguments.items() if _is_named(value)}
    objects = Objects(*(None if node in named else value for node, value in arguments.items()))
    if work_dir is not None:
        named["train.work_dir"] = work_dir
    paths = [Path(file) for file in files]
    if isinstance(cfg, Config):
        given = [*(user_layers(paths) if paths else ()), *editable.layers_of(cfg)]
    else:
        given = user_layers(paths, from_python("cfg", cfg or {}))
    return [*given, from_python("an argument", named, Trust.LITERAL)], objects


def _is_named(value: object) -> bool:
    """A path or an id, an entry such as {"name": ..., "limit": ...}, or a list of those; not a list of rows."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_named, value))
    is_entry = isinstance(value, Mapping) and "name" in value and value.keys() <= Source.model_fields.keys()
    return is_entry or isinstance(value, str | os.PathLike)
