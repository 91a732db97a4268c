"""The contracts of model families and tuners."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tunerhub.errors import UserError, some
from tunerhub.hub import weight_files
from tunerhub.models import parts
from tunerhub.models.family import GENERIC
from tunerhub.models.quiet import quiet_libraries
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.testing.bench import ROWS, Bench, Rows, Trace, bench, gap
from tunerhub.testing.contract import Contract, Nodes
from tunerhub.textfile import read_json_object

_NEW_TOKEN = "<|contract|>"
_FULL = {"tuner.type": "full"}


def check_model(name: str, model: str | Path, *, rows: Rows | None = None, cfg: Nodes | None = None) -> None:
    """It recognises `model` and no stranger, makes up no weight, trains on any cut, and reopens what it trained.

    `model` is a folder with a small checkpoint in the family's own layout.
    """
    contract = Contract("models", name)
    with contract.attempting("`recognises`"):
        stored = read_json_object(Path(model, "config.json"))
        recognises = contract.component.recognises
        contract.require(name == GENERIC or recognises(stored), f"it does not recognise the config.json of {model}.")
        for other in ({}, {"model_type": "no-such-model", "architectures": None}):
            contract.require(not recognises(other), f"it recognises {other}, and would take other families' models.")
    with bench(contract, {"model.type": name, "tuner.dropout": 0.0}, model, rows, cfg) as runs:
        with contract.attempting("loading"):
            first, second = (runs.build(_FULL, {"train.seed": seed}).model.state_dict() for seed in (1, 2))
        random = [key for key in first if not torch.equal(first[key], second[key])]
        contract.require(not random, f"these weights depend on the seed, not on the checkpoint: {some(random)}.")
        _check_missing_weight(runs)
        adapted = runs.train()
        runs.require_learning(adapted)
        runs.require_any_cut(adapted, "One example must not see another or its padding, and dropout must be off.")
        # A whole model may be saved as a native architecture, which is no longer the family's.
        whole = runs.train(_FULL, {"train.max_steps": 1})
        for trace, nodes in ((adapted, {}), (whole, _FULL | {"model.type": "auto"})):
            with contract.attempting("opening the saved model"):
                reopened = runs.build(nodes, {"model.name": trace.run.work_dir})
            runs.require_same_logits(trace, reopened.model, "What is converted on loading must not be so twice.")


def _check_missing_weight(runs: Bench) -> None:
    damaged = Path(shutil.copytree(runs.model, runs.folder / "damaged"))
    file = weight_files(damaged)[0]
    safe = file.suffix == ".safetensors"
    tensors = load_file(file) if safe else torch.load(file, weights_only=True)
    # A matrix of a numbered layer is tied to nothing, so nothing can stand in for it.
    lost = max(tensors, key=lambda key: (any(map(str.isdigit, key)), tensors[key].ndim == 2, key))
    rest = {key: tensor.clone() for key, tensor in tensors.items() if key != lost}
    tensors.clear()  # Windows won't delete a mapped file.
    file.unlink()
    if safe:
        save_file(rest, file, metadata={"format": "pt"})
    else:
        torch.save(rest, file)
    with runs.contract.attempting(f"refusing a checkpoint without {lost} by a UserError"):
        try:
            runs.build({"model.name": damaged})
        except UserError:
            return
    raise runs.contract.broken(f"it loads a checkpoint without {lost}. A missing weight must be a UserError.")


def check_tuner(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
    reopen: Callable[[Path], Any] | None = None,
) -> None:
    """Added tokens train, `state` holds what trains, the result reopens with the same logits, and a resume is exact.

    `reopen` loads the saved folder, where stock peft and transformers can't. In `rows`, use the token <|contract|>.
    """
    contract = Contract("tuners", name, options)
    nodes = {"tuner": contract.node(), "preprocessor.plugins.special_tokens.add": [_NEW_TOKEN]}
    marked = [row | {"completion": _NEW_TOKEN + row["completion"]} for row in ROWS]
    with bench(contract, nodes, model, rows or marked, cfg) as runs:
        whole = runs.train()
        runs.require_learning(whole)
        state = contract.build().state(whole.run.model)
        lost = sorted(whole.last.keys() - state)
        contract.require(not lost, f"`state` lacks what trains: {some(lost)}.")
        before = _new_row(runs.build())
        after = _new_row(whole.run)
        contract.require(gap(before, after), "an added token's embedding does not train. See `token_ids` of `apply`.")
        with contract.attempting("opening the saved model"), quiet_libraries():
            reopened = reopen(whole.run.work_dir / "model") if reopen else open_stock(whole)
        runs.require_same_logits(whole, reopened, "`save` must write all that was trained.")
        runs.require_exact_resume(whole, "`state` must hold every tensor that changes.")


def open_stock(trace: Trace) -> Any:
    """A run's model/, as it opens where tunerhub is not installed."""
    folder = trace.run.work_dir / "model"
    trained = trace.run.model.config
    if not (folder / ADAPTER_CONFIG).is_file():
        return parts.auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)
    auto = peft.AutoPeftModelForSeq2SeqLM if trained.is_encoder_decoder else peft.AutoPeftModelForCausalLM
    bits = {key: value for key, value in vars(trained).items() if key == "quantization_config"}
    return auto.from_pretrained(str(folder), dtype=torch.float32, device_map="cpu", **bits)


def _new_row(run: Any) -> dict[str, torch.Tensor]:
    index = torch.tensor([run.tokenizer.convert_tokens_to_ids(_NEW_TOKEN)])
    return {_NEW_TOKEN: run.model.get_input_embeddings()(index)}
