"""Updates on rows with images, against the stock model and its own processor."""

import re
import threading
from pathlib import Path

import pytest
import torch
from image_support import (
    FAMILIES,
    picture,
    picture_rows,
    row_of,
    saved_picture,
    stock_processor,
    summed_loss,
    textbook,
    textbook_example,
    textbook_loss,
)
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support import PLAIN_SGD, metrics, train, weight_gap, write_rows
from transformers import AutoModelForImageTextToText

import tunerhub
from tunerhub import UserError
from tunerhub.errors import RunError
from tunerhub.forward import probe
from tunerhub.forward.images import Vision
from tunerhub.models import pixels
from tunerhub.models.processor import Processor

TOWER = re.compile(r"vision_model|vision_tower|visual\.(?!merger|deepstack)")
PROJECTOR = re.compile(r"connector|multi_modal_projector|merger")
PACKED = ("smolvlm", "llava", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
load = AutoModelForImageTextToText.from_pretrained


def trains(name, vision):
    return vision == "all" or not (TOWER.search(name) or (PROJECTOR.search(name) and vision == "frozen"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "vision, cfg",
    [
        ("frozen", {}),
        ("all", {}),
        ("projector", {"train.micro_batch_tokens": 64, "train.gradient_checkpointing": True}),
        ("all", {"train.packing": "off", "train.gradient_checkpointing": True}),
    ],
    ids=["frozen", "all", "projector-in-small-passes", "all-padded"],
)
def test_a_full_update_is_the_textbooks(seeing, family, vision, cfg, capsys):
    base, rows = seeing(family), picture_rows()
    result = train(base, rows, PLAIN_SGD, cfg, {"tuner": {"type": "full", "vision": vision}})
    said = capsys.readouterr().err
    assert ("packed path" in said) == (family in PACKED and "train.packing" not in cfg)
    assert "an example a pass" not in said
    expected = load(base)
    for name, weight in expected.named_parameters():
        weight.requires_grad = trains(name, vision)
    losses = textbook(expected, stock_processor(base), rows)
    assert [row["loss"] for row in metrics()] == pytest.approx(losses, rel=1e-5)
    assert weight_gap(load(result.model_dir), expected) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_textbook_tells_two_images_apart(seeing, family):
    model, processor = load(seeing(family)), stock_processor(seeing(family))
    first, second = (row_of("<image>What?", "a fox", images=[saved_picture(seed)]) for seed in (0, 1))
    assert abs(textbook_loss(model, processor, [first]) - textbook_loss(model, processor, [second])) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("vision", ["frozen", "projector", "all"])
def test_an_adapter_is_the_textbooks(seeing, family, vision):
    base, rows = seeing(family), picture_rows()
    result = train(base, rows, PLAIN_SGD, {"tuner.vision": vision})
    names = load_file(result.model_dir / "adapter_model.safetensors")
    assert any(map(TOWER.search, names)) == (vision == "all")
    assert any(map(PROJECTOR.search, names)) == (vision != "frozen")
    config = LoraConfig.from_pretrained(result.model_dir)
    config.inference_mode = False
    model = load(base)
    torch.manual_seed(42)
    expected = get_peft_model(model, config)
    textbook(expected, stock_processor(base), rows)
    assert weight_gap(PeftModel.from_pretrained(load(base), result.model_dir), expected) < 1e-5


@pytest.mark.parametrize("tuner", [{"type": "qlora"}, {"type": "freeze", "last_layers": 1}, {"dora": True}], ids=str)
@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_the_other_tuners_train_the_tower_and_save_what_they_measured(seeing, family, tuner):
    rows = picture_rows()
    result = train(seeing(family), rows, PLAIN_SGD, {"tuner": tuner | {"vision": "all"}}, val=rows)
    model, _ = tunerhub.load_model(result.model_dir)
    before = load(seeing(family)).state_dict()
    changed = [name for name, weight in model.state_dict().items() if "lora_B" in name and weight.any()]
    changed += [
        name for name, weight in model.state_dict().items() if not torch.equal(weight, before.get(name, weight))
    ]
    assert any(map(TOWER.search, changed))
    loss = textbook_loss(model, stock_processor(result.model_dir), rows)
    assert loss.item() == pytest.approx(result.metrics["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_is_near_the_textbook_and_keeps_its_path(seeing, family, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    base, rows = seeing(family), picture_rows()[:4]
    result = train(base, rows, PLAIN_SGD, {"model.dtype": "bf16", "train.device": device, "tuner.vision": "all"})
    assert metrics()[0]["loss"] == pytest.approx(
        textbook_loss(load(base), stock_processor(base), rows).item(), rel=0.02
    )
    assert result.summary["path"] == ("packed path" if family in PACKED else "plain path, chunked head")


@pytest.mark.parametrize("family", PACKED)
def test_passes_in_threads_behind_a_shared_prefix_are_the_textbooks(seeing, family, divided):
    base, rows = seeing(family), picture_rows()[4:]
    result = train(base, rows, PLAIN_SGD, {"tuner": {"type": "full", "vision": "all"}})
    assert divided[0].prefix and (len(divided[0].queues) == 2 or family == "llava")  # Its tower leaves hooks behind.
    expected = load(base)
    textbook(expected, stock_processor(base), rows)
    assert weight_gap(load(result.model_dir), expected) < 1e-5


def pair_rows():
    """Two have the same text and other images."""
    rows = [row for row in picture_rows() if len(row["messages"]) < 4][:4]
    return [row | {"rejected_response": "the lazy one"} for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_is_the_textbooks(seeing, family):
    base, rows = seeing(family), pair_rows() * 2
    result = train(base, rows, PLAIN_SGD, {"tuner": {"type": "full", "vision": "all"}})
    reference = load(base).requires_grad_(False)

    def dpo(model, processor, pairs):
        total = 0
        for row in pairs:
            rejected = row | {"messages": [*row["messages"][:-1], {"role": "assistant", "content": "the lazy one"}]}
            sides = [textbook_example(processor, side) for side in (row, rejected)]
            chosen, other = (summed_loss(reference, *side) - summed_loss(model, *side) for side in sides)
            total -= torch.nn.functional.logsigmoid(0.1 * (chosen - other))
        return total / len(pairs)

    expected = load(base)
    losses = textbook(expected, stock_processor(base), rows, dpo)
    assert [row["loss"] for row in metrics()] == pytest.approx(losses, rel=1e-5)
    assert weight_gap(load(result.model_dir), expected) < 1e-5


def test_kto_asks_each_answer_beside_another_rows_image(seeing):
    base = seeing("smolvlm")
    rows = [row_of("<image>What?", answer, images=[saved_picture(at)]) for at, answer in enumerate(["yes", "no"] * 2)]
    labelled = [row | {"label": at < 2} for at, row in enumerate(rows)]
    cfg = {"tuner": "full", "train.max_steps": 2, "train.optimizer.lr": 1.0, "train.hooks.checkpoint.interval": 1}
    train(base, labelled, PLAIN_SGD, cfg)
    processor = stock_processor(base)
    swapped = [textbook_example(processor, rows[at - 1] | {"images": row["images"]}) for at, row in enumerate(rows)]
    start, now = load(base), load("run/checkpoints/step-000001")
    kl = sum(summed_loss(start, *example) - summed_loss(now, *example) for example in swapped).item() / 4
    assert kl > 0 and metrics()[1]["kl"] == pytest.approx(kl, abs=1e-4)


@pytest.fixture
def tower_calls(monkeypatch):
    """For each call of a tower in a training pass: how many images it got, and whether it kept gradients."""
    calls, run = [], Vision._run_tower

    def noted(self, inputs):
        features = run(self, inputs)
        if torch.is_grad_enabled():
            calls.append((len(inputs["pixel_values"]), features.last_hidden_state.requires_grad))
        return features

    monkeypatch.setattr(Vision, "_run_tower", noted)
    return calls


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
@pytest.mark.parametrize("vision", ["frozen", "projector"])
def test_a_frozen_tower_runs_without_gradients_and_once_for_a_shared_image(seeing, family, vision, tower_calls):
    first, second = saved_picture(0), saved_picture(1)
    rows = [row_of(f"{word} <image>", "yes", images=[first]) for word in ("one", "two", "three")]
    rows.append(row_of("<image>", "no", images=[second]))
    train(seeing(family), rows, PLAIN_SGD, {"tuner.vision": vision, "train.gradient_checkpointing": True})
    assert tower_calls == [(2, False)]


@pytest.mark.parametrize(
    "family, hidden, reason",
    [("gemma3", None, "attends both ways inside an image"), ("qwen2_5_vl", "_positions", "positions of its own")],
)
def test_the_probe_sees_masks_and_positions_whatever_the_tolerance(seeing, family, hidden, reason, monkeypatch):
    monkeypatch.setitem(probe.TOLERANCE, torch.float32, 100.0)
    if hidden:
        monkeypatch.setattr(Vision, hidden, lambda self, batch, _: torch.tensor(batch.positions))
    with pytest.raises(UserError, match=reason):
        train(seeing(family), picture_rows(), {"train.packing": "on"})


def test_images_are_decoded_ahead_in_other_threads_within_a_bound(seeing, monkeypatch):
    rows = [row_of("<image>", "yes", images=[saved_picture(seed)]) for seed in range(24)]
    process, start_more, threads, held = Processor.process, pixels.PixelLoader._start_more, [], []

    def noted(self, image):
        threads.extend([threading.current_thread().name] * bool(image.path))
        return process(self, image)

    def counted(self):
        start_more(self)
        held.append(len(self._started))

    monkeypatch.setattr(Processor, "process", noted)
    monkeypatch.setattr(pixels.PixelLoader, "_start_more", counted)
    monkeypatch.setattr(pixels, "MOST_BYTES", 6 * 4 * 3 * 32 * 32)
    train(seeing("llava"), rows, PLAIN_SGD)
    assert len(threads) == 24 and all(name.startswith("images") for name in threads)
    assert max(held) == 6  # More than an update's four.


def test_a_resume_gives_the_same_bits_and_notices_a_changed_image(seeing):
    base, data = seeing("qwen2_5_vl"), write_rows("rows.jsonl", picture_rows())
    cfg = PLAIN_SGD | {"tuner.vision": "all"}
    whole = train(base, data, cfg, {"train.max_steps": 4}, work_dir="whole")
    train(base, data, cfg, {"train.max_steps": 2})
    name = saved_picture(1)
    saved_picture(7)
    Path("7-40x24.png").replace(name)
    with pytest.raises(UserError, match="one of its images"):
        train(base, data, cfg, {"train.max_steps": 4}, resume=True)
    saved_picture(1)
    resumed = train(base, data, cfg, {"train.max_steps": 4}, resume=True)
    assert weight_gap(*(AutoPeftModel.from_pretrained(str(run.model_dir)) for run in (whole, resumed))) == 0


def test_an_image_that_changes_during_a_run_ends_it(seeing, monkeypatch):
    rows, take = picture_rows(), pixels.PixelLoader.expect

    def changing(self, images):
        picture(9).save(rows[0]["images"][0])
        take(self, images)

    monkeypatch.setattr(pixels.PixelLoader, "expect", changing)
    with pytest.raises(RunError, match=r"0-40x24\.png has changed"):
        train(seeing("llava"), rows, PLAIN_SGD)


@pytest.mark.parametrize(
    "cfg, message",
    [
        ({"trainer": {"type": "grpo", "rewards": {"length": {}}}}, "row 1: the row has images, which a trainer that"),
        ({"trainer": {"type": "distill", "teacher": "."}}, "takes no images, but train_dataset, row"),
        ({"preprocessor.type": "text"}, "row 1: the row has images, which plain text can't take"),
    ],
)
def test_what_cant_take_images_says_so(seeing, cfg, message):
    with pytest.raises(UserError, match=message):
        train(seeing("llava"), picture_rows(), cfg)


def test_a_tower_is_not_trained_on_text_alone(seeing, chats):
    with pytest.raises(UserError, match="no training row has an image"):
        train(seeing("llava"), chats, {"tuner.vision": "all"})
