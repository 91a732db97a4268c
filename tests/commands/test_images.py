"""Each command on a run with images, against stock transformers."""

import io
import json
import re
import shutil
from pathlib import Path

import openai
import pandas as pd
import pytest
from image_support import (
    FAMILIES,
    data_uri,
    picture,
    picture_rows,
    row_of,
    saved_picture,
    stock_answer,
    stock_processor,
    textbook_loss,
)
from local_serve import serving
from pages import blocks
from support import train, write_rows
from transformers import AutoModelForImageTextToText

import tunerhub

load = AutoModelForImageTextToText.from_pretrained
ANSWERS = ("the fox", "the dog", "a story")
QUESTION = "What is this?"


def asked(row):
    return row | {"messages": row["messages"][:-1]}


def rows_in(folder):
    return [
        row_of(f"<image>{QUESTION}", answer, images=[saved_picture(seed, folder=folder)])
        for seed, answer in enumerate(ANSWERS)
    ]


@pytest.fixture(scope="module")
def run(seeing, tmp_path_factory):
    """It has learnt another answer to the same question for each of three pictures."""
    folder = tmp_path_factory.mktemp("seen")
    cfg = {"tuner.vision": "all", "train.optimizer.lr": 5e-3, "train.max_steps": 100, "dataset.cache_dir": str(folder)}
    data = write_rows(folder / "rows.jsonl", rows_in(folder))
    return train(seeing("smolvlm"), data, cfg, {"train.hooks.report": {}}, work_dir=folder / "seen").work_dir


@pytest.fixture
def succeeds(cli):
    def run(*command):
        status, out, err = cli(*command)
        assert status == 0, err
        return out

    return run


def test_preview_shows_each_image_and_plan_counts_them(succeeds, seeing):
    arguments = ("--model", seeing("qwen2_5_vl"), "--data", write_rows("rows.jsonl", picture_rows()))
    shown = succeeds("preview", *arguments)
    assert "<|vision_start|>[image: 40 × 24, 15 tokens]<|vision_end|>What" in shown and "image_pad" not in shown
    assert "image 1: 40 × 24 pixels, 15 tokens" in shown
    examples = list(map(json.loads, succeeds("preview", *arguments, "--json").splitlines()))
    token = load(seeing("qwen2_5_vl")).config.image_token_id
    tokens = sum(example["input_ids"].count(token) for example in examples)
    assert sum(image["tokens"] for example in examples for image in example.get("images", ())) == tokens
    planned = json.loads(succeeds("plan", *arguments, "--json", "--gpu-memory", "8GB"))
    assert (planned["images"], planned["image_tokens"]) == (9, tokens)
    assert f"9 images take {tokens} tokens" in succeeds("plan", *arguments) and f"9 images take {tokens}" in shown
    with_tower = json.loads(succeeds("plan", *arguments, "--json", "--gpu-memory", "8GB", "--cfg", "tuner.vision=all"))
    assert with_tower["bytes"]["activations"] > planned["bytes"]["activations"]


@pytest.mark.parametrize("family", FAMILIES)
def test_predictions_are_those_of_stock_generate(seeing, family):
    base, rows = seeing(family), picture_rows()
    model, processor = load(base), stock_processor(base)
    expected = [stock_answer(model, processor, asked(row), 5) for row in rows]
    assert [row["prediction"] for row in tunerhub.predict(base, rows, max_new_tokens=5)] == expected


def test_predict_reads_paths_beside_its_file_and_goes_on_after_a_bad_image(succeeds, run):
    Path("data").mkdir()
    picture(1).save("data/b.png")
    write_rows("data/new.jsonl", [{"image": name, "question": QUESTION} for name in ("gone.png", "b.png")])
    succeeds("predict", run, "--data", "data/new.jsonl", "--to", "answers.jsonl")
    missing, found = map(json.loads, Path("answers.jsonl").read_text().splitlines())
    assert "gone.png does not exist" in missing["error"]
    assert found == {"image": "b.png", "question": QUESTION, "prediction": "the dog"}


def test_chats_keep_their_images_to_train_on(succeeds, run):
    picture(1).save("b.png")
    pd.DataFrame([{"image": {"bytes": Path("b.png").read_bytes()}, "question": QUESTION}]).to_parquet("new.parquet")
    succeeds("predict", run, "--data", "new.parquet", "--to", "chats.jsonl", "--chats")
    write_rows("typed.jsonl", [row_of(f"<image>{QUESTION}", "the dog", images=["b.png"])])
    written, typed = (
        json.loads(succeeds("preview", "--model", run, "--data", name, "--json"))["labels"]
        for name in ("chats.jsonl", "typed.jsonl")
    )
    assert written == typed


def test_chat_takes_images_by_flag_and_by_command(succeeds, cli, run, monkeypatch):
    assert succeeds("chat", run, "--image", saved_picture(2), "--prompt", QUESTION).strip() == "a story"
    picture(1).save("my photo.png")
    lines = [f"/image {saved_picture(0)}", QUESTION, "/reset", r"/image my\ photo.png", f"<image>{QUESTION}"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert succeeds("chat", run).splitlines() == ["the fox", "the dog"]
    status, _, err = cli("chat", run, "--image", "gone.png", "--prompt", QUESTION)
    assert status == 2 and "gone.png does not exist" in err


def test_eval_scores_and_answers_with_the_images(succeeds, run, seeing):
    data = write_rows("rows.jsonl", rows_in("."))
    flags = ("--baseline", "--metrics", "loss,exact_match", "--predictions", "answers.jsonl", "--json")
    result = json.loads(succeeds("eval", run, "--data", data, *flags))
    before = textbook_loss(load(seeing("smolvlm")), stock_processor(seeing("smolvlm")), rows_in("."))
    assert result["metrics"]["exact_match"] == 1
    assert result["baseline"]["metrics"]["loss"] == pytest.approx(before.item(), rel=1e-5)
    first = json.loads(Path("answers.jsonl").read_text().splitlines()[0])
    assert "[image: 40 × 24" in first["prompt"] and first["images"] == [str(Path(saved_picture(0)).absolute())]


def test_the_report_shows_the_images_beside_their_answers(run):
    answers = json.loads((run / "answers.json").read_text())["answers"]
    assert [row["after"] for row in answers] == list(ANSWERS) and all("before" in row for row in answers)
    shown = re.findall(r'<img src="(data:image/jpeg;base64,[^"]+)"', (run / "report.html").read_text())
    assert shown == [row["images"][0] for row in answers] and len(set(shown)) == 3


def test_serve_takes_only_the_images_that_a_request_holds(run, dead_url):
    def answer(*urls):
        parts = [
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
            {"type": "text", "text": QUESTION},
        ]
        messages = [{"role": "user", "content": parts}]
        return server.client.chat.completions.create(model="seen", messages=messages, temperature=0, max_tokens=8)

    path = Path(saved_picture(0)).absolute()
    with serving(run) as server:
        assert [answer(data_uri(picture(seed))).choices[0].message.content for seed in range(3)] == list(ANSWERS)
        assert answer(data_uri(picture(0, (1500, 1000)))).usage.prompt_tokens < 100  # Over 4 MB.
        for url in (str(path), path.name, path.as_uri(), "gone.png", f"{dead_url}/a.png"):
            with pytest.raises(openai.BadRequestError, match="No path is read here, and no URL is fetched"):
                answer(url)
        with pytest.raises(openai.BadRequestError, match="image 1 is not an image"):
            answer("data:image/png;base64,AAAA")
        with pytest.raises(openai.BadRequestError, match="at most 32 images"):
            answer(*[data_uri(picture(0))] * 33)


@pytest.mark.parametrize("flags", [(), ("--merge",)], ids=["adapter", "merged"])
def test_an_exports_card_answers_about_an_image(succeeds, run, flags, capsys):
    assert "with an image and without" in " ".join(succeeds("export", run, "--to", "out", *flags).split())
    shutil.copy(saved_picture(1), "photo.jpg")
    [code] = blocks(Path("out/README.md").absolute(), "python")
    exec(code.replace("What does this show?", QUESTION), {})
    assert capsys.readouterr().out.strip() == "the dog"
    assert "pipeline_tag: image-text-to-text" in Path("out/README.md").read_text()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tuner", ["lora", "qlora"])
def test_a_merged_tower_answers_in_stock_transformers_as_the_run_does(succeeds, seeing, family, tuner):
    rows = picture_rows()[:4]
    train(
        seeing(family),
        rows,
        {"tuner": {"type": tuner, "vision": "all"}, "train.optimizer.lr": 1e-2, "train.max_steps": 3},
    )
    succeeds("export", "run", "--merge", "--to", "out")
    expected = [stock_answer(load("out"), stock_processor("out"), asked(row), 4) for row in rows]
    assert [row["prediction"] for row in tunerhub.predict("run", rows, max_new_tokens=4)] == expected


def test_an_export_that_prepares_images_otherwise_is_refused(cli, run, monkeypatch):
    def other_mean(processor):
        config = json.loads(processor._files["preprocessor_config.json"]) | {"image_mean": [0.9] * 3}
        return {"preprocessor_config.json": json.dumps(config).encode()}

    monkeypatch.setattr("tunerhub.models.processor.Processor.files_to_save", other_mean)
    status, _, err = cli("export", run, "--merge", "--to", "out")
    assert status == 1 and "its logits differ" in err and not Path("out").exists()


def test_a_fixed_question_goes_with_the_export(succeeds, seeing):
    rows = [{"image": saved_picture(0), "text": "a fox"}]
    train(seeing("llava"), rows, {"preprocessor.src_txt": f"<image>{QUESTION}"})
    succeeds("export", "run", "--merge", "--to", "out")
    assert f'prompt = "{QUESTION}"' in Path("out/README.md").read_text()
    expected = stock_answer(
        load("out"), stock_processor("out"), row_of(f"<image>{QUESTION}", images=[saved_picture(1)]), 6
    )
    assert tunerhub.predict("out", [{"image": saved_picture(1)}], max_new_tokens=6)[0]["prediction"] == expected


def test_a_result_that_went_on_with_plain_text_still_exports(succeeds, run):
    train(run, [{"text": "the quick brown fox"}], {"preprocessor.type": "text"})
    assert "wrote a merged model" in succeeds("export", "run", "--merge", "--to", "out")


def test_gguf_has_no_tower(cli, seeing):
    train(seeing("gemma3"), picture_rows())
    status, _, err = cli("export", "run", "--format", "gguf", "--to", "out")
    assert status == 2 and "was trained on images" in err
