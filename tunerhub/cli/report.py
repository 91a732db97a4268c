"""`tunerhub report`, and what `tunerhub train` says when it is done."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from tunerhub import console, registry
from tunerhub.cli.output import columns, stdout
from tunerhub.console import printable
from tunerhub.errors import UserError
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.runs.report import history, samples
from tunerhub.runs.report.history import History, Ranking
from tunerhub.runs.saved import Result

_OURS = "· tunerhub</title>"


def report(arguments: Namespace) -> None:
    from tunerhub.runs.report import page

    ranking = history.rank(history.read_all([Path(name) for name in arguments.runs]), arguments.metric)
    usual = ranking.runs[0].folder.report if len(ranking.runs) == 1 else Path("comparison.html")
    path = Path(arguments.to).expanduser() if arguments.to else usual
    if path.exists() and not (path.is_file() and _OURS in path.read_text("utf-8", "replace")):
        raise UserError(f"{path} exists, and is not a report. Name another file with --to.")
    page.write(path, ranking)
    if ranking.caution:
        console.note(ranking.caution)
    rows = [_row(run, ranking) for run in ranking.runs]
    if arguments.json:
        keys = {"metric": ranking.key, "ranked_by": None if ranking.caution else ranking.key}
        print(json.dumps({"report": str(path), **keys, "runs": rows}, indent=2, default=str))
        return
    table = [("run", ranking.key, *ranking.differing)]
    for run, row in zip(ranking.runs, rows, strict=True):
        settings = [json.dumps(value, ensure_ascii=False, default=str) for value in row["settings"].values()]
        table.append((run.name, "-" if row["value"] is None else f"{row['value']:.4f}", *settings))
    columns(table, ["cyan", "bold"] + [""] * len(ranking.differing))
    stdout.print(printable(f"report: {path}"))


def _row(run: History, ranking: Ranking) -> dict[str, Any]:
    ranked = run.change(ranking.key)
    return {
        "run": str(run.folder.path),
        "status": run.saved.status,
        "value": ranked.last if ranked else None,
        "metrics": {change.name: change.last for change in run.changes()},
        "settings": {node: run.settings.get(node) for node in ranking.differing},
    }


def closing(result: Result) -> None:
    """What improved, where the files are, and what to type next."""
    run = History.read(result.work_dir)
    reason = f" ({run.summary['stop_reason']})" if run.summary["stop_reason"] else ""
    stdout.print(printable(f"finished after {result.steps} steps{reason}"), style="bold")
    rows = []
    for change in run.changes():
        first = f"{change.first:.4f} at step {change.first_step}  ->" if change.verdict else ""
        rows.append((f"  {change.name}", first, f"{change.last:.4f} at step {change.step}", change.verdict))
    columns(rows, ("cyan", "", "bold", "dim"))
    for trouble in samples.troubles(run):
        console.warn(trouble[0].lower() + trouble[1:])
    stdout.print(printable(f"model: {result.model_dir}  (step {run.saved.model_step})"))
    if run.folder.report.is_file():
        stdout.print(printable(f"report: {run.folder.report}"))
    name = str(result.work_dir)
    name = f"./{name}" if name.startswith("-") else name
    data = [] if run.saved.audit.val_examples else ["--data", "HELD_OUT.jsonl"]
    merge = ["--merge"] if (result.model_dir / ADAPTER_CONFIG).exists() else []
    # `eval` runs no file that only the run names.
    types = {key: reward["type"] for key, reward in run.rewards.items()}
    files = [f"trainer.rewards.{key}.type={file}" for key, file in types.items() if registry.is_path(file)]
    commands = [["eval", name, *data, "--baseline", *(["--cfg", *files] if files else [])], ["chat", name]]
    if run.scores_texts:
        commands = [["eval", name, *data], ["predict", name, "--data", "NEW_ROWS.csv", "--to", "predictions.csv"]]
    stdout.print("next:")
    for command in [*commands, ["export", name, "--to", str(Path(name, "export")), *merge]]:
        stdout.print(printable(f"  tunerhub {console.command_line(*command)}"))
