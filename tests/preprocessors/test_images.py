"""Rows with images in each shape, against the ids of the model's own processor."""

import base64
import csv
import http.server
import json
import random
import shutil
import threading
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pytest
from image_support import (
    FAMILIES,
    data_uri,
    file_of,
    in_parts,
    picture,
    picture_rows,
    row_of,
    saved_picture,
    stock_inputs,
    stock_processor,
    template,
    textbook_example,
)
from support import chat, pairs, prepared, train, trained_runs, write_rows

import tunerhub
from tunerhub import UserError
from tunerhub.data import packing
from tunerhub.preprocessors import encoding, row_stream

QUESTION, ANSWER = "What is this?", "a fox"
PNG = file_of(picture(0))
BASE64 = base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": QUESTION}


def with_parts(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": ANSWER}], **columns}


SHAPES = {
    "ms-swift": row_of(f"<image>{QUESTION}", ANSWER, images=["a.png"]),
    "no placeholder": row_of(QUESTION, ANSWER, images=["a.png"]),
    "query": {"query": QUESTION, "response": ANSWER, "images": "a.png"},
    "alpaca": {"instruction": f"<image>{QUESTION}", "input": "", "output": ANSWER, "images": ["./a.png"]},
    "llava": {
        "id": "000001",
        "image": "a.png",
        "conversations": [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": ANSWER}],
    },
    "openai": with_parts({"type": "image_url", "image_url": {"url": data_uri(picture(0)), "detail": "auto"}}, TEXT),
    "responses": with_parts({"type": "input_image", "image_url": data_uri(picture(0))}, TEXT),
    "anthropic": with_parts(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT
    ),
    "bedrock": with_parts({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": QUESTION}),
    "gemini": with_parts({"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": QUESTION}),
    "qwen": with_parts({"type": "image", "image": "a.png"}, TEXT),
    "trl": with_parts({"type": "image", "index": 0, "text": None}, TEXT | {"index": None}, images=["a.png"]),
    "ollama": {
        "messages": [{"role": "user", "content": QUESTION, "images": [BASE64]}, chat("", ANSWER)["messages"][1]]
    },
    "cauldron": {"images": ["a.png"], "texts": [{"user": QUESTION, "assistant": ANSWER, "source": "made"}]},
    "windows": {"question": QUESTION, "answer": ANSWER, "Image": ".\\a.png"},
}


@pytest.fixture
def base(seeing):
    Path("data").mkdir()
    Path("data/a.png").write_bytes(PNG)
    return seeing("qwen2_5_vl")


def expected(base, row=None):
    inputs, labels = textbook_example(
        stock_processor(base), row or row_of(f"<image>{QUESTION}", ANSWER, images=["data/a.png"])
    )
    return inputs["input_ids"][0].tolist(), labels[0].tolist()


def assert_is_the_plain_row(base, data, cfg=None):
    examples = prepared(base, data, cfg).train
    assert pairs(examples) == [expected(base)]
    assert [image.read() for image in examples[0].images] == [PNG]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_example(base, shape):
    assert_is_the_plain_row(base, write_rows("data/rows.jsonl", [SHAPES[shape]]))


@pytest.mark.parametrize("form", ["parquet", "saved", "dataset", "streamed", "bytes", "pillow", "csv"])
def test_images_inside_the_data(base, form):
    row = {"question": QUESTION, "answer": ANSWER}
    text = datasets.Value("string")
    features = datasets.Features(question=text, answer=text, images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_list([row | {"images": [{"bytes": PNG, "path": "gone.png"}]}], features)
    table.to_parquet("rows.parquet")
    table.save_to_disk("saved")
    with Path("data/rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*row, "images"], [*row.values(), "['a.png']"]])
    given = {"dataset": table, "streamed": table.to_iterable_dataset()}
    if form in given:
        assert tunerhub.train(model=base, data=given[form], cfg={"train.hooks.report": None}).steps == 1
        assert table[0]["images"][0].size == (40, 24)  # The user's own set still decodes.
        return
    named = {"parquet": "rows.parquet", "saved": "saved", "csv": "data/rows.csv"}
    assert_is_the_plain_row(base, named.get(form) or [row | {"image": PNG if form == "bytes" else picture(0)}])


def test_a_caption_is_the_answer_to_the_image_or_to_a_fixed_question(base):
    data = write_rows("data/rows.jsonl", [{"image": "a.png", "text": ANSWER}])
    assert pairs(prepared(base, data).train) == [expected(base, row_of("<image>", ANSWER, images=["data/a.png"]))]
    assert_is_the_plain_row(base, data, {"preprocessor.src_txt": f"<image>{QUESTION}"})


def test_a_file_of_one_row_with_as_many_images_as_messages_is_one_row(base):
    row = row_of("<image><image>", ANSWER, images=["a.png"] * 2)
    [example] = prepared(base, write_rows("data/rows.jsonl", [row])).train
    assert len(example.images) == 2


def test_parts_may_name_the_rows_images_by_index(base):
    first, second = saved_picture(0), saved_picture(1, (24, 64))
    row = with_parts({"type": "image", "index": 1}, {"type": "image", "index": 0}, images=[first, second])
    assert [Path(image.path).name for image in prepared(base, [row]).train[0].images] == [second, first]


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_labels_are_those_of_the_models_processor(seeing, family):
    rows = picture_rows()
    assert pairs(prepared(seeing(family), rows).train) == [expected(seeing(family), row) for row in rows]


def test_an_image_never_has_loss(base):
    row = row_of("<image>one", "two <image> three", images=["data/a.png"] * 2)
    for train_on in ("assistant", "all"):
        data = prepared(base, [row], {"preprocessor.train_on": train_on})
        trained = "".join(trained_runs(data.train[0], data.preprocessor.tokenizer))
        assert "two" in trained and "three" in trained and "image_pad" not in trained


@pytest.mark.parametrize(
    "row, cause",
    [
        (row_of("<image>", "a", images=["b.png"]), r"data/b\.png does not exist.*dataset\.image_folder"),
        (row_of("<image>", "a", images=["rows.jsonl"]), r"rows\.jsonl is not an image"),
        (row_of("<image>", "a", images=["."]), "is not a file"),
        (row_of("<image>", "a", images=["data:image/png;base64,@@"]), "image 1 is not valid base64"),
        (row_of("<image><image>", "a", images=["a.png"]), "has 1 image, but its text has 2 <image>"),
        (row_of("<image>", "a", images=["a.png"] * 2), "has 2 images, but its text has 1 <image>"),
        (row_of("<image>", "a"), "has 0 images, but its text has 1 <image>"),
        (chat("<image>", "a"), "has no image, but its text has <image>"),
        (row_of("<image><image>", "a", images=["a.png", None]), "one of the row's images has no value"),
        (row_of("<image>", "a", images=[7]), "must be a path"),
        (with_parts({"type": "image", "image": "a.png"}, {"type": "text", "text": "<image>"}), "but 2 places"),
        (with_parts({"type": "image", "image": "a.png", "resized_width": 9}), "the key 'resized_width'"),
        (row_of("<|image_pad|>", "a", images=["a.png"]), r"the text holds <\|image_pad\|>"),
        (row_of("<image>", "a", images=[data_uri(picture(0, (900, 2)))]), "processor refuses an image of 900 × 2"),
        (row_of("<image>", "a", images=["http://127.0.0.1:1/a.png?key=1"]), r"a\.png', which is fetched only with"),
        (chat("What?", "a") | {"image_path": "a.png"}, "its column 'image_path' names one"),
        (chat("What?", "a") | {"path": "a.png"}, "its column 'path' names one"),
        (chat("What?", "a") | {"scan": "b.png"}, "nothing reads the column 'scan'.*rename it `images`"),
        (chat("<img>a.png</img>What?", "a"), "a file's name in <img>"),
        (chat("<video>", "a") | {"videos": ["a.mp4"]}, "has 'videos', but tunerhub takes text and images"),
        (chat("<audio>", "a") | {"audios": ["a.wav"]}, "has 'audios', but tunerhub takes text and images"),
        (with_parts({"type": "video_url", "video_url": {"url": "a.mp4"}}), "a part of type 'video_url'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_before_any_weights_load(base, row, cause):
    shutil.copytree(base, "light", ignore=shutil.ignore_patterns("*.safetensors"))
    data = write_rows("data/rows.jsonl", [SHAPES["ms-swift"], row, *[SHAPES["ms-swift"]] * 30])
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        train("light", data)


def test_an_image_folders_captions_are_not_trained_as_documents(base):
    picture(1).save("data/b.webp")
    write_rows("data/metadata.jsonl", [{"file_name": "a.png", "text": ANSWER}])
    with pytest.raises(UserError, match="its column 'file_name' names one"):
        prepared(base, "data")
    assert prepared(base, [{"name": "data", "columns": {"file_name": "images"}}]).train.has_images


def test_each_source_may_have_its_own_folder_of_images(base):
    saved_picture(1, folder="data/val")
    Path("data/val/1-40x24.png").rename("data/val/a.png")
    data = write_rows("data/rows.jsonl", [SHAPES["ms-swift"]])
    cfg = {"dataset.val": [{"name": data, "image_folder": "val"}]}
    assert prepared(base, data, cfg).val[0].images[0].read() == file_of(picture(1))
    with pytest.raises(UserError, match="Keep either"):
        prepared(base, data, cfg | {"dataset.image_folder": "data"})


def test_a_picture_that_is_pasted_into_a_workbook_is_refused(base):
    book = openpyxl.Workbook()
    for row in (["image", "question", "answer"], [None, QUESTION, ANSWER]):
        book.active.append(row)
    book.active.add_image(openpyxl.drawing.image.Image("data/a.png"), "A2")
    book.save("rows.xlsx")
    with pytest.raises(UserError, match="row 2: its cell for 'image' is empty, and pictures that are pasted"):
        prepared(base, "rows.xlsx")


def test_a_fixed_question_about_no_image_is_refused(base):
    with pytest.raises(UserError, match="has no image, but its text has <image>"):
        prepared(base, [{"text": ANSWER}], {"preprocessor.src_txt": f"<image>{QUESTION}"})


def test_in_data_without_images_a_rare_placeholder_is_text(base, chats):
    assert len(prepared(base, [*chats * 3, chat("What does <image> do in SVG?", "a")]).train) == 28


def test_rows_that_hold_images_are_encoded_a_few_at_a_time(base, monkeypatch):
    sizes, encode = [], encoding.DataEncoder.encode_batch
    monkeypatch.setattr(row_stream, "BATCH_BYTES", 3 * len(PNG))
    monkeypatch.setattr(
        encoding.DataEncoder, "encode_batch", lambda *given: sizes.append(len(given[1])) or encode(*given)
    )
    assert len(prepared(base, [SHAPES["ms-swift"] | {"images": [PNG]}] * 7).train) == 7
    assert sizes == [3, 3, 1]


def test_urls_are_fetched_when_asked_and_kept(base):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path == "/a.png" else 404)
            self.end_headers()
            self.wfile.write(PNG)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        data = write_rows("rows.jsonl", [SHAPES["ms-swift"] | {"images": [f"{url}/a.png"]}])
        with pytest.raises(UserError, match=r"dataset\.fetch_urls=true"):
            prepared(base, data)
        for _ in range(2):
            assert_is_the_plain_row(base, data, {"dataset.fetch_urls": True})
        assert asked == ["/a.png"]
        with pytest.raises(UserError, match=r"row 1: image 1 can't be fetched.*404"):
            prepared(base, [SHAPES["ms-swift"] | {"images": [f"{url}/b.png"]}], {"dataset.fetch_urls": True})
        server.shutdown()


def test_the_cache_follows_the_images_and_holds_no_copy_of_them(base):
    def images(cfg=None):
        data = prepared(base, "data/rows.jsonl", {"dataset.bad_rows": "skip", "dataset.max_dropped": 1} | (cfg or {}))
        return [image.read() for example in data.train for image in example.images]

    write_rows("data/rows.jsonl", [row_of("<image>", "a", images=[name]) for name in ("a.png", "b.png")])
    assert images() == [PNG]
    [records] = Path(".cache").rglob("records")
    written = records.stat().st_ino, (records.parent / "images").stat().st_mtime_ns
    assert images() == [PNG] and written == (records.stat().st_ino, (records.parent / "images").stat().st_mtime_ns)
    assert sum(file.stat().st_size for file in records.parent.iterdir()) < len(PNG)
    other = file_of(picture(1))
    Path("data/b.png").write_bytes(PNG)
    assert images() == [PNG, PNG]
    Path("data/a.png").write_bytes(other)
    assert images() == [other, PNG]
    Path("b.png").write_bytes(other)
    assert images({"dataset.image_folder": "."}) == [other]


def test_rows_that_differ_only_in_their_images_are_different_rows(base):
    for folder, seed in (("one", 0), ("two", 1)):
        Path(folder).mkdir()
        picture(seed).save(f"{folder}/a.png")
        write_rows(f"{folder}/rows.jsonl", [SHAPES["ms-swift"]] * 2)
    cfg = {"preprocessor.plugins.dedupe": {}}
    decoded = [SHAPES["ms-swift"] | {"images": [picture(seed)]} for seed in (0, 0, 1)]
    for data in (["one/rows.jsonl", "two/rows.jsonl"], decoded):
        records = prepared(base, data, cfg).train.records
        assert len(records) == len(set(records["digest"])) == len(set(records["prompt"])) == 2
    assert len(prepared(base, "one/rows.jsonl", {"dataset.val": ["two/rows.jsonl"]}).val) == 2


def test_equal_rows_that_only_speak_of_images_are_repeats_in_any_folder(base):
    for folder in ("one", "two"):
        Path(folder).mkdir()
        write_rows(f"{folder}/rows.jsonl", [{"prompt": "Images or words?", "completion": "image"}])
    data = ["one/rows.jsonl", "two/rows.jsonl"]
    assert len(prepared(base, data, {"preprocessor.plugins.dedupe": {}}).train) == 1


def test_cutting_never_splits_an_image(seeing):
    base, row = seeing("smolvlm"), picture_rows()[3]
    [whole] = prepared(base, [row]).train
    last = whole.images[-1]
    for length in (last.start, last.start + 1, last.end - 1, last.end):
        [cut] = prepared(base, [row], {"preprocessor.sequence_length": length, "dataset.max_dropped": 1}).train
        kept = (last.end, 4) if length == last.end else (last.start, 3)
        assert (len(cut), len(cut.images)) == kept
    with pytest.raises(UserError, match=r"preprocessor\.max_pixels could make smaller"):
        prepared(base, [row], {"preprocessor.sequence_length": 20})


@pytest.mark.parametrize("seed", range(10))
def test_in_a_packed_row_each_target_follows_its_own_images(seeing, seed):
    rng, pictures = random.Random(seed), [saved_picture(number) for number in range(3)]
    texts = ["".join(rng.choices(["<image>", "one "], k=3)) for _ in range(8)]
    rows = [row_of(text, "yes", images=rng.choices(pictures, k=text.count("<image>"))) for text in texts]
    batch = packing.tree(packing.in_order(list(prepared(seeing("llava"), rows).train))[0])
    in_row = np.full(batch.size, "", object)
    for start, image in batch.images:
        in_row[start : start + image.tokens] = image.digest
    first_predictors = np.cumsum([0] + [example.targets for example in batch.examples])
    for example, first in zip(batch.examples, first_predictors, strict=False):
        path = next(path for _, path in batch.segments if batch.predictors[first] in path)
        seen = [digest for digest in in_row[path] if digest]
        assert seen == [image.digest for image in example.images for _ in range(image.tokens)]
    contexts = {
        (tuple(example.input_ids[: image.end]), tuple(example.images[: at + 1]))
        for example in batch.examples
        for at, image in enumerate(example.images)
    }
    assert len(batch.images) == len(contexts)


class Greeting(tunerhub.PreprocessorPlugin):
    def edit_example(self, example, preprocessor):
        return tunerhub.Example([9, 9, *example.input_ids], [-100, -100, *example.labels])


def test_a_plugin_that_knows_nothing_of_images_keeps_them(base):
    tunerhub.register("preprocessors", "greeting")(Greeting)
    rows = [row_of("<image>", "a", images=["data/a.png"])]
    [plain], [edited] = (prepared(base, rows, cfg).train for cfg in ({}, {"preprocessor.plugins.greeting": {}}))
    assert edited.images == [plain.images[0].moved(2)]


@pytest.mark.parametrize("family, fewer", [("smolvlm", True), ("qwen2_5_vl", True), ("llava", False)])
def test_max_pixels_bounds_an_image_and_is_saved_for_the_stock_processor(seeing, family, fewer):
    base, cfg = seeing(family), {"preprocessor.max_pixels": 1024}
    rows = [row_of("<image>", "a", images=[saved_picture(0, (200, 120))])]
    [whole], [bounded] = prepared(base, rows).train, prepared(base, rows, cfg).train
    assert (len(bounded) < len(whole)) == fewer
    saved = train(base, rows, cfg).model_dir
    assert (
        bounded.input_ids.tolist() == expected(saved, rows[0])[0] == prepared(saved, rows).train[0].input_ids.tolist()
    )


NO_SYSTEM = template("<image>").replace("in messages", "in messages if message.role != 'system'")


@pytest.mark.parametrize("kind", ["no system prompt", "only text", "the processor's own"])
def test_the_saved_template_writes_images_as_training_did(seeing, kind):
    base = shutil.copytree(seeing("smolvlm"), Path("base"))
    cfg = {"preprocessor.chat_template": {"no system prompt": NO_SYSTEM, "only text": "chatml"}.get(kind)}
    if kind == "the processor's own":
        (base / "chat_template.jinja").unlink()
        (base / "chat_template.json").write_text(json.dumps({"chat_template": template("Look: <image>")}))
        config = json.loads((base / "tokenizer_config.json").read_text())
        (base / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "Text. " + template("")}))
    rows = picture_rows()[2:6]
    data = prepared(base, rows, cfg)
    processor = stock_processor(train(base, rows, cfg).model_dir)
    for row, example in zip(rows, data.train, strict=True):
        assert stock_inputs(processor, in_parts(row))["input_ids"][0].tolist() == example.input_ids.tolist()
    texts = [processor.decode(example.input_ids) for example in data.train]
    assert "Tell me a story" in texts[2] and ("Look: " in texts[2]) == ("Text. " in texts[0]) == ("own" in kind)


def test_a_template_that_leaves_an_image_out_is_refused(seeing):
    only_users = template("{% if message.role == 'user' %}<image>{% endif %}")
    row = row_of("<image>", "a", images=[saved_picture(0)] * 2, system="<image>")
    with pytest.raises(UserError, match="writes 1 of the conversation's 2 images"):
        prepared(seeing("smolvlm"), [row], {"preprocessor.chat_template": only_users})
