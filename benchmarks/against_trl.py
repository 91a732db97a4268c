"""The losses and weights of our trainers beside TRL's, on a tiny model. See docs/benchmarks.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from peers import HERE, python_of

# The cases are the tests' too. TRL's environment has no tunerhub, so its process gets them as JSON.
sys.path.append(str(HERE.parent / "tests"))
TOLERANCE = 1e-5
Job = dict[str, Any]


def job_for(case: str, folder: Path) -> Job:
    """What TRL needs for the same run. Ours has been made, and has left its samples."""
    import trl_cases as cases

    kind, nodes = case.split()[0], cases.CASES[case]
    options = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": cases.RATE}
    options |= {"max_steps": cases.STEPS, "per_device_train_batch_size": cases.BATCH}
    job = {"case": case, "kind": kind, "options": options, "rows": cases.ROWS[kind], "model": cases.start(case)}
    if kind in ("kto", "reward"):
        options |= nodes
        return job
    if kind == "dpo":
        options |= {"loss_type": [nodes["loss"]], "beta": nodes["beta"]}
        return job
    options |= {"max_completion_length": cases.NEW_TOKENS, "temperature": nodes.get("temperature", 1.0)}
    options |= {"shuffle_dataset": False, "pad_to_multiple_of": None}
    steps = range(1, cases.STEPS + 1, nodes.get("updates_per_batch", 1))
    job["samples"] = [json.loads((folder / "ours" / case / f"samples-{step}.json").read_text()) for step in steps]
    if kind == "distill":
        options["beta"] = {"forward": 0.0, "jsd": 0.5, "reverse": 1.0}[nodes["divergence"]]
        return job
    names = {"loss": "loss_type", "scale": "scale_rewards", "updates_per_batch": "num_iterations"}
    options |= {names.get(node, node): value for node, value in nodes.items() if node != "rewards"}
    if nodes.get("loss") == "gspo":
        options |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
    weights = cases.reward_weights(case)
    options |= {"num_generations": cases.GROUP, "per_device_train_batch_size": cases.BATCH * cases.GROUP}
    options["reward_weights"] = list(weights.values())
    drawn = [ids for batch in job["samples"] for _, ids in batch]
    job["rewards"] = [
        {str((ids, level)): cases.REWARDS[key](ids, level) for ids in drawn for level in range(3)} for key in weights
    ]
    return job


def from_table(table: dict[str, float | None]) -> Callable[..., list[float | None]]:
    def reward(completion_ids: list[list[int]], level: list[int], **columns: Any) -> list[float | None]:
        return [table[str(sample)] for sample in zip(completion_ids, level, strict=True)]

    return reward


def replay(trainer: Any, job: Job) -> None:
    """Our samples take the place of TRL's. A private method, since distillation has no `rollout_func`."""
    batches = iter(job["samples"])

    def generate(prompt_ids: list[list[int]], *others: Any) -> Any:
        prompts, answers = map(list, zip(*next(batches), strict=True))
        if prompt_ids != prompts:
            raise SystemExit(f"{job['case']}: TRL has other prompts than ours.")
        return (answers, None, None) if job["kind"] == "grpo" else answers

    trainer._generate_single_turn = generate


def theirs(folder: Path) -> None:
    import trl
    from datasets import Dataset

    logs = {}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "disable_tqdm": True}
    for job in json.loads((folder / "jobs.json").read_text()):
        name = {"dpo": "DPO", "kto": "KTO", "reward": "Reward", "grpo": "GRPO", "distill": "Distillation"}[job["kind"]]
        options = getattr(trl, f"{name}Config")(str(folder / "trl" / job["case"]), **quiet, **job["options"])
        parts = {"teacher_model": str(folder / "teacher")} if job["kind"] == "distill" else {}
        parts |= {"reward_funcs": list(map(from_table, job["rewards"]))} if "rewards" in job else {}
        rows = Dataset.from_list(job["rows"])
        with mock.patch.object(Dataset, "shuffle", lambda rows, seed: rows):  # KTO has no option to keep the order.
            trainer = getattr(trl, f"{name}Trainer")(
                str(folder / job["model"]), args=options, train_dataset=rows, **parts
            )
        if "samples" in job:
            replay(trainer, job)
        trainer.train()
        trainer.save_model()
        logs[job["case"]] = [row for row in trainer.state.log_history if "loss" in row]
    (folder / "logs.json").write_text(json.dumps({"trl": trl.__version__, "logs": logs}))


def compare(folder: Path, record: bool) -> None:
    import trl_cases as cases

    cases.make_models(folder)
    runs = {case: cases.run(case, folder) for case in cases.CASES}
    (folder / "jobs.json").write_text(json.dumps([job_for(case, folder) for case in runs]))
    subprocess.run([python_of("trl"), __file__, "--as-trl", folder], check=True, stdout=sys.stderr)
    said = json.loads((folder / "logs.json").read_text())
    kept, wrong = {"trl": said["trl"]}, []
    print(f"{'TRL ' + said['trl']:40}{'losses':>10}{'gap':>10}{'moved':>10}{'gap':>10}{'clipped':>10}")
    for case, (model, rows) in runs.items():
        moved, logs = cases.movement(folder, case, folder / "trl" / case), said["logs"][case]
        losses = [row["loss"] for row in logs]
        loss_gap = max(abs(row["loss"] - loss) for row, loss in zip(rows, losses, strict=True))
        weight_gap = (cases.movement(folder, case, model) - moved).abs().max()
        clipped = max(row.get("clip_ratio/region_mean", 0) for row in logs)
        figures = max(map(abs, losses)), loss_gap, moved.abs().max(), weight_gap, clipped
        print(f"{case:40}" + "".join(f"{figure:10.2g}" for figure in figures))
        kept[case] = {"losses": losses, "projections": cases.projections(moved)}
        if not (loss_gap <= TOLERANCE and weight_gap <= TOLERANCE):
            wrong.append(case)
    if record:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in kept.items())
        cases.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if wrong:
        raise SystemExit(f"more than {TOLERANCE} from TRL: {'; '.join(wrong)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="write TRL's numbers to the file that the tests read")
    parser.add_argument("--as-trl", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trl:
        theirs(options.as_trl)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.record)


if __name__ == "__main__":
    main()
