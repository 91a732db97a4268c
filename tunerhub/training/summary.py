"""Writing summary.json."""

import json
import platform
from dataclasses import astuple
from pathlib import Path
from typing import Any

import tunerhub
from tunerhub import disk, libraries, registry
from tunerhub.config.layers import DEFAULT
from tunerhub.data.stats import Finding
from tunerhub.data.stream.position import Position
from tunerhub.distributed import ranks
from tunerhub.engines.base import Engine
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.pipeline import Data
from tunerhub.preprocessors.stream.sample import Stream
from tunerhub.training import memory
from tunerhub.training.run import Run

_LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "accelerate", "bitsandbytes", "datasets")


def write(run: Run, model_step: int | None = None, hooks_done: bool = False) -> None:
    if not run.is_main:
        return
    state = vars(run.state)
    summary = {
        "status": run.status,
        "hooks_done": hooks_done,
        "steps": run.step,
        "total_steps": run.total_steps,
        **{key: state[key] for key in ("examples", "tokens", "target_tokens", "computed_tokens", "train_seconds")},
        "peak_memory_bytes": max(run.peak_memory, memory.peak(run.engine.device)),
        "dropped": run.data.dropped(),
        "path": str(run.executor.scorer.path),
        "engine": run.engine.name,
        "world_size": ranks.size(),
        "stop_reason": run.state.stop_reason,
        "model_step": model_step,
        "metrics": run.state.metrics.get(model_step or 0, {}),
        "higher_is_better": run.state.higher_is_better,
        **({"labels": run.data.labels.names} if run.data.labels else {}),
        "run_digest": run.signature.digest(),
        "start": {
            "weights": "".join(run.signature.contents[node] or "" for node in ("model.name", "tuner.init_from")),
            "is_adapter": run.writer.source.adapter is not None,
            "teacher": run.signature.contents.get("trainer.teacher"),
        },
        "versions": versions(run.engine),
        "origins": _origins(run),
        "audit": _audit(run.data),
    }
    if run.data.stream and run.state.stream:
        _count_stream(summary, run.data.stream, run.state.stream)
    disk.write_text(run.folder.summary, json.dumps(summary, indent=2) + "\n")


def _origins(run: Run) -> dict[str, str]:
    """The layer that set each node that isn't a default. A resume from the run's own config.yaml changes none."""
    now = {entry.node: entry.layer.label for entry in run.config.entries() if entry.layer is not DEFAULT}
    earlier = run.folder.saved_summary().origins
    if earlier is None:
        return now
    return earlier | {node: label for node, label in now.items() if Path(label).name != run.folder.config.name}


def _audit(data: Data) -> dict[str, Any]:
    records = data.train.records
    return {
        "rows": data.stats.rows,
        "examples": len(data.train),
        "val_examples": len(data.val or ()),
        "val_fingerprint": data.val and data.val.fingerprint(),
        "tokens": int(records["length"].sum()),
        "target_tokens": int(records["targets"].sum()),
        "lengths": [astuple(bucket) for bucket in audit.histogram(data.train, 20)],
        "findings": _described(audit.findings(data)),
    }


def _count_stream(summary: dict[str, Any], stream: Stream, position: Position) -> None:
    """What has been read so far takes the place of the sample's counts."""
    stats = position.stats()
    stats.add(stream.val_stats)
    note = f"the data is streamed. The lengths are those of its first {stream.sampled_rows:,} rows."
    findings = [*stats.findings, Finding("note", note, 0, "")]
    summary["dropped"] = stats.dropped()
    summary["audit"] |= {key: summary[key] for key in ("examples", "tokens", "target_tokens")}
    summary["audit"] |= {"rows": stats.rows, "findings": _described(findings)}
    names = [[stream.corpus.sources[index].name for index in sources] for sources, _ in stream.corpus.mixture()]
    summary["stream"] = [
        {"sources": sources, "examples": at.examples, "passes": at.bookmark.passes}
        for sources, at in zip(names, position.strands, strict=True)
    ]


def _described(findings: list[Finding]) -> list[list[str]]:
    return [[finding.level, audit.describe(finding)] for finding in findings]


def versions(engine: Engine) -> dict[str, str]:
    installed = {name: version for name in (*_LIBRARIES, *engine.libraries) if (version := libraries.version(name))}
    return {
        "tunerhub": tunerhub.__version__,
        "python": platform.python_version(),
        **installed,
        **registry.plugin_versions(),
    }
