"""Hybrids on the packed path: their mixers read each sequence whole and apart, and nothing else computes padding."""

import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import CASES, HYBRIDS, PACKED, PLAIN
from head_support import NAMES, descend, labelled, opened, stock_logits, stock_targets
from pair_support import preference_rows, textbook_on_pairs
from support import PLAIN_SGD, behind_one_prefix, load, metrics, summary, textbook, train, weight_gap
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tunerhub
from tunerhub.data import packing, rectangles
from tunerhub.data.examples import Example
from tunerhub.data.packing import Budget
from tunerhub.forward import mixers, probe
from tunerhub.forward.attention import Unsupported
from tunerhub.forward.scorer import ForwardPath, Scorer
from tunerhub.libraries.transformers import enable_checkpointing
from tunerhub.testing import tiny_model

FULL = PLAIN_SGD | {"tuner.type": "full"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny_model(tmp_path_factory.mktemp("hybrid"), CASES[kind][0], **CASES[kind][1]) for kind in HYBRIDS}


@pytest.fixture
def hybrid(folders):
    return folders["convolutions"]


def branching(lengths, shared=5):
    rng = np.random.default_rng(0)
    return [
        Example(np.r_[np.arange(3, 3 + shared), 20 + at, rng.integers(3, 300, n)][:n]) for at, n in enumerate(lengths)
    ]


def packed_scorer(model):
    return Scorer(model, ForwardPath(packed=True, mixing=mixers.mixing_of(model)))


def gradients(model):
    found = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    return found


def train_object(model, folder, rows, cfg=FULL):
    return tunerhub.train(model=model, tokenizer=AutoTokenizer.from_pretrained(folder), data=rows, cfg=cfg)


@pytest.mark.parametrize("kind", HYBRIDS)
@pytest.mark.parametrize(
    ("lengths", "groups"),
    [((70, 8, 9, 66, 20), ()), ((70, 8, 9, 66, 20), ([4], [0, 3], [1, 2])), ((2,), ())],
    ids=["one rectangle", "three", "one token"],
)
def test_any_rectangles_give_the_stock_gradients(folders, kind, lengths, groups):
    model, examples = load(folders[kind]), branching(lengths)
    for example in examples:
        ids = torch.tensor(example.input_ids).long()[None]
        functional.cross_entropy(model(ids, use_cache=False).logits[0, :-1], ids[0, 1:], reduction="sum").backward()
    expected, scorer = gradients(model), packed_scorer(model)
    with scorer.mode(training=True):
        scorer.set_recomputing(bool(groups))
        loss = -scorer(replace(packing.tree(examples), rectangles=groups)).log_probs.sum()
        backward = threading.Thread(target=loss.backward)  # As on a GPU.
        backward.start()
        backward.join()
    for found, wanted in zip(gradients(model), expected, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-5


def test_projections_compute_no_padding_and_a_shared_token_once(folders, monkeypatch):
    model, batch, tokens = load(folders["linear attention"]), packing.tree(branching((40, 9, 20), shared=7)), set()
    linear = functional.linear
    monkeypatch.setattr(functional, "linear", lambda *given: tokens.add(given[0].shape[:-1].numel()) or linear(*given))
    with (scorer := packed_scorer(model)).mode(training=False):
        scorer(batch)
    assert tokens == {39 + 1 + 12}


def test_a_pass_reads_no_value_on_the_host(folders):
    model, read = load(folders["linear attention"]), []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            read.extend([function] * (function is torch.ops.aten._local_scalar_dense.default))
            return function(*arguments, **options or {})

    with (scorer := packed_scorer(model)).mode(training=True), Reads():
        scorer(packing.tree(branching((9, 20)))).log_probs.sum().backward()
    assert not read


def test_a_rectangle_of_its_own_for_each_pass_calls_each_module_once(hybrid):
    model, calls = load(hybrid), Counter()
    for module in model.model.modules():
        module.register_forward_hook(lambda module, *_: calls.update([module]))
    batches = rectangles.one_a_pass(branching((200, 9, 20, 8, 150, 11)), Budget(400, 400), 1)
    with (scorer := packed_scorer(model)).mode(training=False):
        for batch in batches:
            scorer(batch)
    assert len(batches) > 1 and set(calls.values()) == {len(batches)}


@pytest.mark.parametrize("kind", HYBRIDS)
def test_threads_behind_one_prefix_make_the_textbooks_update(folders, kind, chats, divided):
    rows = behind_one_prefix(chats[:4])
    result = train(folders[kind], rows, FULL)
    assert [(len(plan.queues), bool(plan.prefix)) for plan in divided] == [(2, True)]
    assert weight_gap(load(result.model_dir), textbook(folders[kind], rows)[0]) < 1e-5


def test_a_model_that_comes_with_checkpointing_on_is_left_an_ordinary_one(hybrid, chats):
    model = load(hybrid)
    enable_checkpointing(model, {"use_reentrant": False})
    result = train_object(model, hybrid, chats[:4], FULL | {"train.gradient_checkpointing": True})
    assert result.summary["path"] == PACKED
    assert weight_gap(model, textbook(hybrid, chats[:4])[0]) < 1e-5
    for mixer in mixers.find(model):
        assert not any("forward" in vars(part) or part._forward_pre_hooks for part in mixer.modules())


def test_checkpointing_repeats_an_adapters_dropout(hybrid, chats):
    def trained(name, dropout, recomputes):
        nodes = {
            "tuner.dropout": dropout,
            "train.gradient_checkpointing": recomputes,
            "tuner.target_modules": "in_proj",
        }
        return load(train(hybrid, chats[:8], PLAIN_SGD, nodes, work_dir=name).model_dir)

    kept = trained("kept", 0.5, False)
    assert (
        weight_gap(kept, trained("recomputed", 0.5, True)) < 1e-6 < 1e-3 < weight_gap(kept, trained("none", 0, False))
    )


def test_dpo_makes_the_textbooks_update(hybrid):
    rows = preference_rows(6)
    result = train(hybrid, rows, FULL, {"trainer.type": "dpo", "train.optimizer.lr": 0.02})
    expected, _ = textbook_on_pairs(hybrid, rows, {"type": "dpo"}, lora=False, epochs=1, lr=0.02)
    assert summary()["path"] == PACKED and weight_gap(load(result.model_dir), expected) < 1e-5


def test_a_classifier_makes_the_textbooks_update(folders):
    folder, rows = folders["linear attention"], labelled(8)
    model = AutoModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate(NAMES)))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for part in (model, tokenizer):
        part.save_pretrained("classifier")
    train("classifier", rows, FULL, {"trainer.type": "classify", "train.optimizer.lr": 0.02})

    def loss_of(update):
        return functional.cross_entropy(stock_logits(model, tokenizer, update), stock_targets(update, "single"))

    descend(model, rows, loss_of, epochs=1)
    assert summary()["path"] == PACKED and weight_gap(opened("run/model")[0], model) < 1e-5


def test_a_routers_loss_is_taken_on_the_packed_path(chats):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    model = tiny_model("model", "jamba", mamba_d_state=4, **experts)
    with_loss = load(train(model, chats[:1], FULL, {"trainer.router_loss": 1.0}).model_dir)
    assert summary()["path"] == PACKED and weight_gap(with_loss, textbook(model, chats[:1])[0]) > 1e-4


LEAKS = {
    "between sequences": lambda output: output + 1e-9 * output.roll(1, 0),
    "from later tokens": lambda output: output + 1e-9 * output.flip(1).cumsum(1).flip(1),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_mixer_that_leaks_too_faintly_for_the_tolerance_is_caught(hybrid, chats, leak, capsys):
    model = load(hybrid)
    [mixer] = mixers.find(model)
    mixer.out_proj.register_forward_hook(lambda module, arguments, output: LEAKS[leak](output))
    assert train_object(model, hybrid, chats[:4]).summary["path"] == PLAIN
    assert "which the model can't use: one example's tokens reach another's." in capsys.readouterr().err
    assert weight_gap(model, textbook(hybrid, chats[:4])[0]) < 1e-5


def test_a_mixer_that_is_not_found_is_caught_in_16_bits_too(folders, chats, monkeypatch, capsys):
    monkeypatch.setattr(mixers, "mixing_of", lambda model: None)
    monkeypatch.setitem(probe.TOLERANCE, torch.bfloat16, 100)
    train(folders["linear attention"], chats[:2], {"model.dtype": "bf16"})
    assert "one example's tokens reach another's" in capsys.readouterr().err


@pytest.mark.parametrize("nodes", [{"model.dtype": "bf16"}, {"tuner.type": "qlora"}, {"tuner.dora": True}], ids=str)
def test_other_precisions_and_tuners_have_the_padded_paths_loss_and_gradient(folders, chats, nodes):
    def first_step(packing):
        train(folders["linear attention"], chats[:4], PLAIN_SGD, nodes, {"train.packing": packing}, work_dir=packing)
        return [metrics(packing)[0][key] for key in ("loss", "grad_norm")]

    assert first_step("on") == pytest.approx(first_step("off"), rel=0.05 if "model.dtype" in nodes else 1e-3)


def test_layers_of_an_unknown_kind_are_refused_by_name(hybrid):
    config = load(hybrid).config
    config.layer_types = ["conv", "indexed_attention"]
    with pytest.raises(Unsupported, match="it has indexed_attention layers"):
        probe.check_config(config, 100, 100)
