"""`tunerhub doctor`."""

import json
from argparse import Namespace
from collections import Counter
from dataclasses import asdict, astuple

from tunerhub import console
from tunerhub.cli.output import columns, stdout
from tunerhub.doctor.examination import examine
from tunerhub.doctor.findings import Findings
from tunerhub.errors import RunError, some


def doctor(arguments: Namespace) -> None:
    console.say("training tiny models, which takes a minute or two")
    findings = examine(arguments.nproc_per_node, lambda check: console.say(f"{check.name}: {check.status}"))
    if arguments.json:
        print(json.dumps(asdict(findings), indent=2))
    else:
        _show(findings)
    failed = [check.name for check in findings.checks if check.status == "failed"]
    if failed:
        raise RunError(f"these checks failed: {some(failed, 6)}.")


def _show(findings: Findings) -> None:
    rows = [(name, version) for name, version in findings.versions.items() if version]
    rows.append(("not found", ", ".join(name for name, version in findings.versions.items() if not version)))
    for device in findings.devices:
        memory = f", {device['memory_bytes'] / 1e9:.1f} GB" if device["memory_bytes"] else ""
        rows.append((device["device"], device["name"] + memory))
    columns(rows, ("cyan", ""))
    stdout.print()
    columns(map(astuple, findings.checks), ("cyan", "bold", ""))
    counts = Counter(check.status for check in findings.checks)
    stdout.print(f"\n{counts['ok']} ok, {counts['failed']} failed, {counts['skipped']} skipped")
