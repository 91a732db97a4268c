"""`tunerhub report`, and what `tunerhub train` says when it is done."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from tunerhub import console
from tunerhub.cli.output import columns, stdout
from tunerhub.console import printable
from tunerhub.errors import UserError
from tunerhub.runs.report import history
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
    rows: list[dict[str, Any]] = [
        {
            "run": str(run.folder.path),
            "status": run.summary["status"],
            "value": change.last if (change := run.change(ranking.key)) else None,
            "metrics": {one.name: one.last for one in run.changes()},
            "settings": {node: run.settings.get(node) for node in ranking.differing},
        }
        for run in ranking.runs
    ]
    if arguments.json:
        keys = {"metric": ranking.key, "ranked_by": None if ranking.caution else ranking.key}
        print(json.dumps({"report": str(path), **keys, "runs": rows}, indent=2, default=str))
        return
    cells = [
        (run.name, "-" if row["value"] is None else f"{row['value']:.4f}", *map(_shown, row["settings"].values()))
        for run, row in zip(ranking.runs, rows, strict=True)
    ]
    columns([("run", ranking.key, *ranking.differing), *cells], ("cyan", "bold", *[""] * len(ranking.differing)))
    stdout.print(printable(f"report: {path}"))


def closing(result: Result) -> None:
    """What improved, where the files are, and what to type next."""
    run, summary = history.History.read(result.work_dir), result.summary
    reason = f" ({summary['stop_reason']})" if summary["stop_reason"] else ""
    stdout.print(printable(f"finished after {result.steps} steps{reason}"), style="bold")
    columns(
        [
            (
                f"  {one.name}",
                f"{one.first:.4f} at step {one.first_step}  ->" * bool(one.verdict),
                f"{one.last:.4f} at step {one.step}",
                one.verdict,
            )
            for one in run.changes()
        ],
        ("cyan", "", "bold", "dim"),
    )
    stdout.print(printable(f"model: {result.model_dir}  (step {summary['model_step']})"))
    if run.folder.report.is_file():
        stdout.print(printable(f"report: {run.folder.report}"))
    name = str(result.work_dir)
    name = f"./{name}" if name.startswith("-") else name
    data = [] if summary.get("audit", {}).get("val_examples") else ["--data", "HELD_OUT.jsonl"]
    merge = ["--merge"] * (result.model_dir / "adapter_config.json").exists()
    stdout.print("next:")
    for command in (
        ["eval", name, *data, "--baseline"],
        ["chat", name],
        ["export", name, "--to", str(Path(name, "export")), *merge],
    ):
        stdout.print(printable(f"  tunerhub {console.command_line(*command)}"))


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
