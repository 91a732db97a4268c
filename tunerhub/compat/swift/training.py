"""`swift sft`, `pt` and `rlhf` as the nodes of one job."""

import datetime
import re
from pathlib import Path

from tunerhub.compat.swift import data, methods, model, records, tuning, updates
from tunerhub.compat.swift.flags import Flags, Nodes

_TRAIN_ON = {"default": "assistant", "last_round": "last", "all": "all"}
_VERSION = re.compile(r"v(\d+)")


def job(flags: Flags, ranks: int) -> Nodes:
    """All but the run's folder, which depends on what is on the disk when it starts."""
    method = methods.name_of(flags)
    name = flags["model"] or next(iter(flags["adapters"]), None)
    if not name:
        flags.refuse("model", "it is needed, and names the model to train")
    batch = updates.Batch(flags, ranks, default_passes=1 if method == "grpo" else None)
    # ms-swift reads no configuration.json, and in training no args.json unless it is asked to.
    nodes = {"model.name": name, "model.use_config": bool(flags["load_args"])} | model.loading(flags)
    nodes |= _preprocessor(flags, method) | data.training_data(flags, records.validates(flags))
    nodes |= tuning.tuner(flags, has_dropout=flags.command != "rlhf")
    nodes |= flags.nodes("seed", "ddp_timeout") | updates.batches(flags, batch) | methods.trainer(flags, batch)
    if flags["use_cpu"]:
        nodes["train.device"] = "cpu"
    if flags["torch_compile"]:
        nodes["train.compile"] = True
    return nodes | updates.optimizing(flags) | records.hooks(flags, method)


def _preprocessor(flags: Flags, method: str) -> Nodes:
    is_text = not flags.get("use_chat_template", flags.command != "pt")
    if is_text and method == "seq_cls":
        nodes: Nodes = {"preprocessor.src_txt": "{messages[0].content}"}
    elif is_text:
        nodes = {"preprocessor.type": "text"}
        if method != "sft" or flags.command != "pt":
            flags.refuse("use_chat_template", "only `swift pt` and seq_cls do without a chat template")
    else:
        nodes = model.prompts(flags, generates=method in ("grpo", "gkd"))
        nodes["preprocessor.empty_reasoning"] = "train" if flags["disable_ignore_empty_think"] else "skip"
    length = flags["max_length"] or flags["max_model_len"]
    if length:
        nodes["preprocessor.sequence_length"] = length
    strategy = flags.get("truncation_strategy", "delete")
    is_document = is_text and method == "sft"
    if strategy == ("right" if is_document else "split"):
        reason = "a long document is split into windows, or deleted" if is_document else "only plain text is split"
        flags.refuse("truncation_strategy", reason)
    nodes["preprocessor.overflow"] = "drop" if strategy == "delete" else "cut"
    return nodes | _loss_scale(flags, method, is_text) | flags.nodes("new_special_tokens")


def _loss_scale(flags: Flags, method: str, is_text: bool) -> Nodes:
    if method in ("seq_cls", "rm"):
        return {}
    default = {"sft": "default", "pt": "all", "rlhf": "last_round"}[flags.command]
    # Its own default skips an empty reasoning too.
    parts = [part for part in flags.get("loss_scale", default).split("+") if part != "ignore_empty_think"]
    name = "+".join(parts) or "default"
    if name not in _TRAIN_ON:
        flags.refuse("loss_scale", f"a token has loss or has none, so tunerhub has only {', '.join(_TRAIN_ON)}")
    elif method in ("sft", "gkd") and not is_text:
        return {"preprocessor.train_on": _TRAIN_ON[name]}
    elif name != default:
        flags.refuse("loss_scale", f"for this method, tunerhub has only {default}")
    return {}


def timestamp() -> str:
    return f"{datetime.datetime.now():%Y%m%d-%H%M%S}"


class OutputFolder:
    """`--output_dir`, in which each run gets a folder of its own. A run that resumes keeps the one that it has."""

    def __init__(self, flags: Flags) -> None:
        name = Path(flags["model"] or "").name
        self.path = Path(flags["output_dir"] or Path("output", name)).expanduser()
        self.has_versions: bool = flags["add_version"]
        self.resumed = _resumed_run(flags)

    def newest(self) -> Path | None:
        versions = self._versions()
        return versions[max(versions)] if versions and self.has_versions else None

    def choose(self) -> Path:
        if self.resumed:
            return self.resumed
        number = max(self._versions(), default=-1) + 1
        return self.path / f"v{number}-{timestamp()}" if self.has_versions else self.path

    def _versions(self) -> dict[int, Path]:
        return {int(found[1]): path for path in self.path.glob("v*") if (found := _VERSION.match(path.name))}


def _resumed_run(flags: Flags) -> Path | None:
    """The run that --resume_from_checkpoint is, or is the newest checkpoint of."""
    if not flags["resume_from_checkpoint"]:
        return None
    path = Path(flags["resume_from_checkpoint"]).expanduser()
    run = path.resolve().parent.parent if path.resolve().parent.name == "checkpoints" else path
    checkpoints = sorted((run / "checkpoints").glob("step-*[0-9]"), key=lambda one: (len(one.name), one.name))
    if (path / "trainer_state.json").is_file():
        problem = "is ms-swift's own, whose optimizer can't be resumed. Start anew from it, by --adapters or --model"
    elif not (path.is_dir() and checkpoints):
        problem = "is neither a run of tunerhub's with a checkpoint, nor such a checkpoint"
    elif run != path and path.resolve() != checkpoints[-1]:
        problem = f"is not the run's newest, {checkpoints[-1].name}, and going on from it would lose the later ones"
    else:
        return run
    flags.refuse("resume_from_checkpoint", f"{path} {problem}")
    return None
