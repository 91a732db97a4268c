"""Short runs around one component, and the comparisons that several checks make between them."""

import copy
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tunerhub import registry
from tunerhub.commands.train import build_trainer, load_config
from tunerhub.config.editable import Config
from tunerhub.data.examples import Example, TokenSequence, sequences_of
from tunerhub.errors import cause
from tunerhub.models.quantised import protect_four_bits
from tunerhub.testing.contract import Contract, Nodes
from tunerhub.testing.tiny import tiny_model
from tunerhub.training.run import Run

Rows = Sequence[Mapping[str, Any]]
Weights = dict[str, Tensor]

# Of unequal lengths, so that a mean of means differs from a mean, and with shared prefixes for the packed path.
ROWS = [
    {"prompt": "What is the sum of one and two?", "completion": "The answer is three."},
    {"prompt": "What is the sum of two and one?", "completion": "three"},
    {"prompt": "Tell me a story.", "completion": "The quick brown fox and the lazy dog are well, thank you."},
    {"prompt": "Hello there", "completion": "Hello"},
    {"prompt": "Are you well?", "completion": "yes"},
    {"prompt": "Hello there, how are you?", "completion": "I am well, thank you. How are you?"},
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(ROWS, reversed(ROWS), strict=True)
]
ROWS_FOR: dict[str | None, Rows] = {
    "labelled": [{"text": row["prompt"], "label": "question" if "?" in row["prompt"] else "other"} for row in ROWS],
    "feedback": [row | {"label": number % 2 == 0} for number, row in enumerate(ROWS)],
}
"""By the preprocessor that a trainer declares."""
WATCHER = f"{Path(__file__).with_name('watcher.py')}:Watcher"
# Adam and clipping would both hide a gradient of the wrong scale.
_NODES = {
    "model.dtype": "fp32",
    "train.device": "cpu",
    "train.max_steps": 4,
    "train.batch_size": 3,
    "train.optimizer": {"type": "sgd", "lr": 0.05},
    "train.max_grad_norm": None,
    "train.hooks.checkpoint.interval": None,
    "train.hooks.report": None,
    "train.hooks.contract_watcher.type": WATCHER,
}


class _Crash(Exception):
    pass


@dataclass
class Trace:
    """What one start of a run did."""

    run: Any = None
    weights: dict[int, Weights] = field(default_factory=dict)
    """The trainable weights at the start and after each step."""
    losses: dict[int, float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return max(self.weights)

    @property
    def last(self) -> Weights:
        return self.weights[self.steps]

    @property
    def examples(self) -> list[Example]:
        return list(self.run.data.train)


@dataclass
class Bench:
    contract: Contract
    folder: Path
    model: Path
    rows: Rows
    layers: list[Nodes]
    """The component's nodes, then the caller's."""
    validates: bool = False

    def config(self, *changes: Nodes) -> Config:
        places = {"model.name": self.model, "dataset.cache_dir": self.folder / "cache"}
        files = []
        # A file a layer, so that they merge as layers do, and so that ./tunerhub.yaml is not read.
        for number, nodes in enumerate([_NODES | places, *self.layers, *changes]):
            files.append(self.folder / f"layer-{number}.json")
            files[-1].write_text(json.dumps(dict(nodes), default=str), "utf-8")
        return load_config(*files)

    def build(self, *changes: Nodes, resume: bool = False) -> Any:
        train = copy.deepcopy(list(self.rows))
        val = copy.deepcopy(train) if self.validates else None
        return build_trainer(self.config(*changes), train_dataset=train, val_dataset=val, resume=resume)

    def train(self, *changes: Nodes, work_dir: Path | None = None, crash_at: int | None = None) -> Trace:
        """A `work_dir` that holds a run is resumed."""
        trace = Trace()

        def watch(run: Run) -> None:
            trace.run = run
            named = run.model.named_parameters()
            trace.weights[run.step] = {name: weight.detach().clone() for name, weight in named if weight.requires_grad}
            if run.update:
                trace.losses[run.step] = run.update.loss
            if run.step == crash_at:
                raise _Crash

        resume = bool(work_dir and work_dir.exists())
        place = {"train.work_dir": work_dir or tempfile.mkdtemp(dir=self.folder)}
        what = "resuming" if resume else "a short run"
        with self.contract.attempting(what), watching(watch):
            try:
                self.build(*changes, place, resume=resume).train()
            except _Crash:
                pass
            except Exception as error:
                if trace.run and isinstance(trace.run.error, _Crash):
                    raise self.contract.broken(f"when a run fails, it hides why with {cause(error)}") from error
                raise
        return trace

    def require_learning(self, trace: Trace) -> None:
        self.contract.require(gap(trace.weights[0], trace.last) > 0, "training moved no weight.")

    def require_exact_resume(self, whole: Trace, advice: str) -> Trace:
        """Crash half-way, go on from the checkpoint with new objects, and return that second start."""
        saved = whole.steps // 2
        if not saved:
            return whole
        work_dir = self.folder / "resumed"
        self.train({"train.hooks.checkpoint.interval": saved}, work_dir=work_dir, crash_at=saved + 1)
        resumed = self.train(work_dir=work_dir)
        self.contract.require(
            whole.steps == resumed.steps, f"a run of {whole.steps} steps makes {resumed.steps} if resumed. {advice}"
        )
        difference = gap(whole.last, resumed.last)
        self.contract.require(not difference, f"a resumed run's weights differ by {difference:.2g}. {advice}")
        return resumed

    def require_any_cut(self, whole: Trace, advice: str) -> None:
        """Compare the first update with the same one made an example at a time on the plain path."""
        cut = self.train({"train": {"micro_batch_tokens": 1, "packing": "off", "max_steps": 1}})
        problem = "depends on how an update is cut into micro-batches"
        together, apart = whole.losses[1], cut.losses[1]
        self.contract.require(
            math.isclose(together, apart, rel_tol=1e-4, abs_tol=1e-6),
            f"the loss {problem}: {together:.6g} together, but {apart:.6g} one example at a time. {advice}",
        )
        moved = gap(whole.weights[0], whole.weights[1])
        difference = gap(whole.weights[1], cut.weights[1])
        self.contract.require(difference <= 1e-3 * moved + 1e-6, f"the gradient {problem}. {advice}")

    def require_same_logits(self, trace: Trace, reopened: Any, advice: str) -> None:
        with self.contract.attempting("running the saved model"):
            protect_four_bits(reopened)
        for sequence in sequences_of(trace.examples)[:3]:
            with self.contract.attempting("running the saved model"):
                trained = _logits(trace.run.model, sequence)
                saved = _logits(reopened.eval(), sequence)
            difference = float((trained - saved).abs().max()) if trained.shape == saved.shape else math.inf
            self.contract.require(
                difference <= 1e-4, f"the saved model's logits differ by {difference:.2g} from the trained. {advice}"
            )


@contextmanager
def bench(
    contract: Contract, nodes: Nodes, model: str | Path | None, rows: Rows | None, cfg: Nodes | None
) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # Windows keeps a mapped model's files.
        folder = Path(model or tiny_model(Path(name, "model")))
        yield Bench(contract, Path(name), folder, rows or ROWS, [nodes, cfg or {}])


def watching(listener: Callable[[Run], None]) -> AbstractContextManager[object]:
    """Within the block, a run that has the hook `WATCHER` calls this at its start and after each step."""
    return mock.patch.object(registry.resolve("hooks", WATCHER), "listener", listener, create=True)


def gap(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """The largest difference between two sets of weights."""
    if first.keys() != second.keys():
        return math.inf
    gaps = ((first[name].detach().float() - second[name].detach().float()).abs().max() for name in first)
    return max((float(largest.nan_to_num(math.inf)) for largest in gaps), default=0.0)


@torch.no_grad()
def _logits(model: Any, sequence: TokenSequence) -> Tensor:
    ids = torch.from_numpy(sequence.input_ids).long()[None]
    if len(sequence.encoder_ids):
        return model(input_ids=torch.from_numpy(sequence.encoder_ids).long()[None], decoder_input_ids=ids).logits
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
