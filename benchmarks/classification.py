"""The recipe for classifiers beside transformers' Trainer with the same settings. See docs/benchmarks.md."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

RECIPE = Path(__file__).parent.parent / "configs" / "classify.yaml"
Row = dict[str, str]


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def timed(*arguments: object) -> float:
    """The whole process, from its start to its end."""
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - started


def write_split(train: Path, to: Path) -> None:
    """The rows that the recipe trains on and holds out, as tokens, so that both tools get the same."""
    from tunerhub.commands.preview import preview
    from tunerhub.config import layers

    data = preview([layers.from_file(RECIPE), layers.from_python("cfg", {"dataset.train": str(train)})]).data
    assert data.labels
    sides = [
        [{"input_ids": row.input_ids.tolist(), "label": data.labels.target(row.extras["label"])} for row in side]
        for side in data.sets
    ]
    to.write_text(json.dumps([data.labels.names, *sides]))


def as_trainer(folder: Path) -> None:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

    recipe: dict[str, Any] = yaml.safe_load(RECIPE.read_text())
    name, options = recipe["model"]["name"], recipe["train"]
    labels, train, val = json.loads((folder / "split.json").read_text())
    set_seed(42)
    model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels)))
    arguments = TrainingArguments(
        str(folder / "trainer"),
        num_train_epochs=options["max_epochs"],
        per_device_train_batch_size=options["batch_size"],
        per_device_eval_batch_size=options["batch_size"],
        learning_rate=options["optimizer"]["lr"],
        lr_scheduler_type=options["lr_scheduler"]["type"],
        warmup_steps=options["warmup_ratio"],
        eval_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def by_pipeline(model: Path, rows: list[Row]) -> list[str]:
    from transformers import pipeline

    classify = pipeline("text-classification", str(model), device="cpu")
    return [found["label"] for found in classify([row["text"] for row in rows], batch_size=32)]


def accuracy(said: list[str], rows: list[Row]) -> float:
    return sum(label == row["category"] for label, row in zip(said, rows, strict=True)) / len(rows)


def compare(train: Path, test: Path, folder: Path) -> None:
    rows, run, predictions = read(test), folder / "run", folder / "predictions.csv"
    write_split(train, folder / "split.json")
    fresh = ("--cfg", f"dataset.cache_dir={folder / 'cache'}", "train.device=cpu")
    training = timed("-m", "tunerhub", "train", RECIPE, "--data", train, "--work-dir", run, *fresh)
    predicting = timed("-m", "tunerhub", "predict", run, "--data", test, "--to", predictions)
    ours = [row["prediction"] for row in read(predictions)]
    agreed = sum(first == second for first, second in zip(ours, by_pipeline(run / "model", rows), strict=True))
    print(f"tunerhub: {accuracy(ours, rows):.2%} in {training:.0f} s, and {predicting:.0f} s to predict")
    print(f"transformers' pipeline gives its label for {agreed:,} of {len(rows):,} rows", flush=True)
    theirs = timed(__file__, train, test, "--as-trainer", folder)
    print(f"Trainer: {accuracy(by_pipeline(folder / 'trainer', rows), rows):.2%} in {theirs:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a CSV file with the columns text and category")
    parser.add_argument("test", type=Path)
    parser.add_argument("--as-trainer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trainer:
        as_trainer(options.as_trainer)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(options.train, options.test, Path(folder))


if __name__ == "__main__":
    main()
