"""SmolVLM-256M-Instruct learns where things are in generated pictures, and its merged export answers as it does.

    python benchmarks/pictures.py [FOLDER]

A picture has three shapes of different colours in three of its corners. A training row asks about each in turn, and a
held-out row about one, in a picture of its own. An answer is right if its letters are those of the corner's name.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECIPE = Path(__file__).parent.parent / "configs" / "images.yaml"
TRAINING, HELD_OUT, NEW_TOKENS = 320, 100, 8
ONE_TILE = 512 * 512
CORNERS = {"top left": (64, 64), "top right": (192, 64), "bottom left": (64, 192), "bottom right": (192, 192)}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
SIDES = {"triangle": 3, "square": 4, "circle": 60}


def draw(path: Path, rng: random.Random) -> list[tuple[str, str]]:
    """Returns a question about each shape, with its answer."""
    picture = Image.new("RGB", (256, 256), "white")
    exchanges = []
    for corner, colour in zip(rng.sample(list(CORNERS), 3), rng.sample(COLOURS, 3), strict=True):
        shape = rng.choice(list(SIDES))
        x, y = (centre + rng.randint(-16, 16) for centre in CORNERS[corner])
        ImageDraw.Draw(picture).regular_polygon((x, y, rng.randint(26, 42)), SIDES[shape], fill=colour)
        exchanges.append((f"Where is the {colour} {shape}: top left, top right, bottom left or bottom right?", corner))
    picture.save(path)
    return exchanges


def write_rows(folder: Path, name: str, count: int, questions: int, seed: int) -> Path:
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        image = f"{name}-{number}.png"
        turns = [{"user": question, "assistant": answer} for question, answer in draw(folder / image, rng)]
        rows.append({"messages": turns[:questions], "images": [image]})
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tunerhub(*arguments: object) -> float:
    """Returns the seconds that the whole command took."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tunerhub", *map(str, arguments)], check=True)
    return time.perf_counter() - started


def predictions(model: object, rows: Path, to: Path) -> list[dict[str, Any]]:
    options = ("--max-new-tokens", NEW_TOKENS, "--cfg", f"preprocessor.max_pixels={ONE_TILE}")
    tunerhub("predict", model, "--data", rows, "--to", to, *options)
    return [json.loads(line) for line in to.read_text().splitlines()]


def right(rows: list[dict[str, Any]]) -> int:
    def letters(text: str) -> str:
        return re.sub("[^a-z]", "", text.lower())

    return sum(letters(row["prediction"]) == letters(row["messages"][0]["assistant"]) for row in rows)


def stock_answers(export: Path, rows: list[dict[str, Any]], folder: Path) -> list[str]:
    """With no options: the export's own files say how large an image may be."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor, model = AutoProcessor.from_pretrained(export), AutoModelForImageTextToText.from_pretrained(export)
    answers = []
    for row in rows:
        image = {"type": "image", "path": str(folder / row["images"][0])}
        chat = [{"role": "user", "content": [image, {"type": "text", "text": row["messages"][0]["user"]}]}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        answers.append(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers


def main(folder: Path) -> None:
    training = write_rows(folder, "training", TRAINING, questions=3, seed=0)
    held_out = write_rows(folder, "held-out", HELD_OUT, questions=1, seed=1)
    before = predictions(MODEL, held_out, folder / "before.jsonl")
    nodes = ("dataset.val_size=0", "train.batch_size=8", "train.optimizer.lr=5e-4")
    seconds = tunerhub("train", RECIPE, "--data", training, "--work-dir", folder / "run", "--cfg", *nodes)
    after = predictions(folder / "run", held_out, folder / "after.jsonl")
    tunerhub("export", folder / "run", "--merge", "--to", folder / "merged")
    stock = stock_answers(folder / "merged", after, folder)
    same = sum(answer.strip() == row["prediction"].strip() for answer, row in zip(stock, after, strict=True))
    print(f"right of {HELD_OUT}: {right(before)} before, {right(after)} after {seconds:.0f} s of training")
    print(f"the merged export gives the same answer in stock transformers for {same} of {HELD_OUT}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
