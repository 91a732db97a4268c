"""The contracts of preprocessors and preprocessing plugins."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from tunerhub.data.examples import IGNORE, POOLED, Example
from tunerhub.errors import UserError, brief, some
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors.base import PreprocessorPlugin
from tunerhub.testing.bench import Bench, Rows, bench
from tunerhub.testing.contract import Contract, Nodes
from tunerhub.testing.models import open_stock

_STRANGE_ROW = {"no such column": None, "nor this one": None}
_LENGTH = 512


def check_preprocessor(
    name: str,
    options: Nodes | None = None,
    *,
    model: str | Path | None = None,
    rows: Rows | None = None,
    cfg: Nodes | None = None,
) -> None:
    """A `Preprocessor` gives sound examples that depend on the row alone, and refuses a wrong row by a `RowError`.

    A `PreprocessorPlugin` keeps the tokens' ids, edits rows the same way every time, and has its edits to the model
    saved. `rows` must be of the shape that the component reads.
    """
    contract = Contract("preprocessors", name, options)
    is_plugin = issubclass(contract.component, PreprocessorPlugin)
    key = name if name.isidentifier() else "checked"
    node = f"preprocessor.plugins.{key}" if is_plugin else "preprocessor"
    with bench(contract, {node: contract.node()}, model, rows, cfg) as runs:
        check = _check_plugin if is_plugin else _check_encoder
        check(runs)
        trace = runs.train({"train.max_steps": 2})
        if is_plugin:
            with contract.attempting("opening the saved model"), quiet_libraries():
                reopened = open_stock(trace)
            runs.require_same_logits(trace, reopened, "`edit_model` must return the ids of the rows that it changes.")


def _check_encoder(runs: Bench) -> None:
    contract = runs.contract
    rows = copy.deepcopy(list(runs.rows))
    with contract.attempting("encoding"):
        first, second = _prepared(runs), _prepared(runs)
        _check_cache_key(contract, first, second)
        encoded = [first.encode(row) for row in rows]
        contract.require(rows == list(runs.rows), "`encode` changes the row that it is given.")
        for number, examples in enumerate(encoded, 1):
            listed = isinstance(examples, list) and all(isinstance(example, Example) for example in examples)
            contract.require(listed, f"`encode` gave {brief(examples)} for row {number}, not a list of Examples.")
            for example in examples:
                _check_example(contract, example, len(first.tokenizer), f"row {number}")
        backwards = [second.encode(row) for row in reversed(rows)][::-1]
    for number, (examples, again) in enumerate(zip(encoded, backwards, strict=True), 1):
        same = list(map(Example.digest, examples)) == list(map(Example.digest, again))
        contract.require(same, f"the examples of row {number} depend on chance or on other rows.")
    with contract.attempting(f"refusing the row {_STRANGE_ROW} by a RowError"):
        try:
            made = first.encode(dict(_STRANGE_ROW))
        except UserError:
            made = []
    contract.require(not made, f"it makes an example of the row {_STRANGE_ROW}, in place of a RowError.")


def _prepared(runs: Bench) -> Any:
    """The config settles what is `auto` among the options."""
    settled = {key: value for key, value in runs.config().preprocessor.items() if key not in ("type", "plugins")}
    preprocessor = runs.contract.build(**settled)
    preprocessor.model_config = AutoConfig.from_pretrained(runs.model)
    preprocessor.prepare(AutoTokenizer.from_pretrained(runs.model), _LENGTH)
    return preprocessor


def _check_example(contract: Contract, example: Example, vocabulary: int, place: str) -> None:
    ids, labels = example.input_ids, example.labels
    trained = ~np.isin(labels, (IGNORE, POOLED))
    strange = [str(index) for index in (*example.encoder_ids, *ids, *labels[trained]) if not 0 <= index < vocabulary]
    contract.require(not strange, f"{place} has ids that the tokenizer lacks: {some(strange)}.")
    aligned = np.array_equal(labels[trained], ids[trained])
    shifted = np.array_equal(labels[:-1][trained[:-1]], ids[1:][trained[:-1]])
    contract.require(aligned or not shifted, f"the labels of {place} are shifted, but must align with the ids.")


def _check_plugin(runs: Bench) -> None:
    contract = runs.contract
    with contract.attempting("editing the tokenizer"):
        first, second = contract.build(), contract.build()
        tokenizer = AutoTokenizer.from_pretrained(runs.model)
        _check_cache_key(contract, first, second)
        before = tokenizer.get_vocab()
        first.edit_tokenizer(tokenizer)
        once = tokenizer.get_vocab()
        contract.require(before.items() <= once.items(), "`edit_tokenizer` changes the ids of tokens that were there.")
        second.edit_tokenizer(tokenizer)
        contract.require(
            tokenizer.get_vocab() == once,
            "`edit_tokenizer` adds more to a tokenizer that it has edited, as it would when a result is trained on.",
        )
    with contract.attempting("editing the rows"):
        edited = list(first.edit_rows(iter(copy.deepcopy(runs.rows))))
        again = list(second.edit_rows(iter(copy.deepcopy(runs.rows))))
        val = list(first.edit_rows(iter(copy.deepcopy(runs.rows))))
    contract.require(all(isinstance(row, dict) for row in edited), "`edit_rows` must yield dicts.")
    contract.require(edited == again, "`edit_rows` gives other rows each time, so a run could not resume.")
    contract.require(
        edited == val or not first.cacheable, "it claims to be cacheable, but `edit_rows` remembers earlier calls."
    )


def _check_cache_key(contract: Contract, first: Any, second: Any) -> None:
    keys = {json.dumps(instance.cache_key(), default=repr) for instance in (first, second) if instance.cacheable}
    contract.require(len(keys) < 2, "its `cache_key` differs between equal instances, so the cache would never hit.")
