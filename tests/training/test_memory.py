"""Choosing the size of a pass from the free memory, and recovering when a device runs out."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
from support import PLAIN_SGD, chat, load, summary, textbook, train, weight_gap
from torch.utils.checkpoint import checkpoint
from transformers import AutoTokenizer

import tunerhub
from tunerhub.config.schema import TrainOptions
from tunerhub.cpu import host
from tunerhub.data import packing
from tunerhub.data.examples import Example
from tunerhub.forward import needs, recomputing
from tunerhub.forward.needs import Cost, Needs
from tunerhub.training import memory

MEGABYTE_A_TOKEN = Needs(kept=Cost(per_token=10**6), kept_recomputing=Cost(per_token=10**5))
NEVER, ALWAYS = math.inf, 0


@pytest.mark.parametrize(
    ("gigabytes", "lengths", "options", "expected"),
    [
        (80, (500, 500), {}, (16384, NEVER)),
        (4, (500, 500), {}, (2048, NEVER)),
        (4, (3000, 3000), {}, (16384, ALWAYS)),
        (4, (500, 3000), {}, (2048, 2800)),
        (4, (500, 3000), {"gradient_checkpointing": False}, (2048, NEVER)),
        (0.2, (100, 100), {}, (1024, ALWAYS)),
        (0.2, (100, 100), {"batch_size": 1}, (256, NEVER)),
        (4, (500, 500), {"micro_batch_tokens": 4096}, (4096, 2800)),
        (4, (100, 100), {"micro_batch_tokens": 4096}, (4096, NEVER)),
        (4, (500, 500), {"gradient_checkpointing": True}, (16384, ALWAYS)),
    ],
)
def test_activations_are_recomputed_only_when_they_do_not_fit(gigabytes, lengths, options, expected):
    options, free = TrainOptions.model_construct(**options), int(gigabytes * 1e9)
    chosen = memory.plan(options, MEGABYTE_A_TOKEN, free, memory.Lengths(*lengths), "cuda", True)
    assert (chosen.budget.most, chosen.recompute_above) == expected


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_one_long_row_recomputes_its_own_pass_alone(llama, chats, monkeypatch, capsys, tuner):
    monkeypatch.setattr(needs, "estimate", lambda *_: MEGABYTE_A_TOKEN)
    monkeypatch.setattr(memory, "free_bytes", lambda *_: 300 * 10**6 / memory.CPU_SHARE)
    rows, model, passes = [*chats[:3], chat("a", "ça " * 100), *chats[3:]], load(llama), []

    def note(norm, given):
        if norm.training:
            passes.append((given[0].shape[1], model.model.layers[0].gradient_checkpointing))

    model.model.norm.register_forward_pre_hook(note)
    cfg = PLAIN_SGD | {"tuner": tuner, "train.max_epochs": 2}
    result = tunerhub.train(model=model, tokenizer=str(llama), data=rows, cfg=cfg)
    assert "with gradient checkpointing in passes of over 299" in capsys.readouterr().err
    assert [size > 300 for size, recomputes in passes if recomputes] == [True, True] and len(passes) > 6
    assert not model.get_input_embeddings()._forward_hooks
    assert weight_gap(load(result.model_dir), textbook(llama, rows, epochs=2, lora=tuner == "lora")[0]) < 1e-5


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 900,
                "job/memory.current": 500,
                "job/memory.stat": "inactive_file 100",
                "job/step/memory.max": "max",
            },
        ),
        (
            "4:memory:/hidden\n3:cpu:/",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 500,
                "memory/memory.stat": "total_inactive_file 100",
            },
        ),
    ],
)
def test_a_containers_limit_counts(monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "CGROUPS", Path())
    monkeypatch.setattr(host, "OWN_CGROUPS", Path("own"))
    assert host.free_bytes() == 500


def test_the_choice_is_printed_and_what_cannot_fit_is_refused_at_the_start(llama, monkeypatch, capsys):
    rows, off = [{"input_ids": [7] * 500}], {"train.packing": "off"}
    monkeypatch.setattr(host, "free_bytes", lambda: 6 * 10**6)
    train(llama, rows, off)
    assert "up to 256 tokens a pass, with gradient checkpointing (0.0 GB free)" in capsys.readouterr().err
    monkeypatch.setattr(host, "free_bytes", lambda: 10**6)
    with pytest.raises(
        tunerhub.UserError, match=r"doesn't fit.*a pass of 500 tokens.*lower preprocessor.sequence_length"
    ):
        train(llama, rows, off, work_dir="less")
    assert not Path("less").exists()


def short_of_memory(llama, tokens, unless_recomputing=False):
    """Fails late in a pass, and only after the update's first one has left its gradients."""
    model, calls = load(llama), []

    def check(module, arguments):
        calls.append(model.training)
        spared = unless_recomputing and model.model.layers[0].gradient_checkpointing
        if model.training and sum(calls) > 1 and arguments[0].shape[1] > tokens and not spared:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.norm.register_forward_pre_hook(check)
    return model


@pytest.mark.parametrize(("tokens", "said"), [(90, "in passes of up to"), (10, "with gradient checkpointing from now")])
def test_out_of_memory_repeats_the_same_update_in_smaller_passes(llama, chats, capsys, tokens, said):
    model = short_of_memory(llama, tokens, unless_recomputing=True)
    cfg = PLAIN_SGD | {"tuner": "full", "train.micro_batch_tokens": 150}
    tunerhub.train(model=model, tokenizer=AutoTokenizer.from_pretrained(llama), data=chats, cfg=cfg)
    assert said in capsys.readouterr().err
    assert weight_gap(model, textbook(llama, chats)[0]) < 1e-5


def test_out_of_memory_with_nothing_left_to_try_says_what_to_change(llama):
    with pytest.raises(tunerhub.RunError, match=r"ran out of memory .* Lower preprocessor.sequence_length\.$"):
        tunerhub.train(
            model=short_of_memory(llama, 5),
            tokenizer=str(llama),
            data=[chat("a", "b")],
            work_dir="run",
            cfg={"train.max_steps": 2},
        )
    assert summary()["status"] == "failed"


def test_passes_are_even_and_cut_between_prefixes_and_grow_to_keep_a_long_one():
    def sizes(examples, usual, most):
        return [batch.size for batch in packing.packed([Example(ids) for ids in examples], packing.Budget(usual, most))]

    assert sizes([[at] * 101 for at in range(6)], 500, 2000) == [300, 300]
    two_families = [[prefix] * 100 + [at] * 11 for prefix in (1, 2) for at in range(3, 8)]
    assert sizes(two_families, 280, 280) == [150, 150]
    one_family = [[1] * 200 + [at] * 51 for at in range(2, 18)]
    assert (sizes(one_family, 768, 768), sizes(one_family, 768, 2048)) == ([600, 600], [1000])


def test_a_recomputed_layer_drops_the_same_values_where_torch_would_not_see_to_it():
    def gradient(run):
        torch.manual_seed(0)
        values = torch.ones(64, requires_grad=True)
        run(lambda one: torch.nn.functional.dropout(one).square(), values).sum().backward()
        return values.grad.tolist(), torch.rand(()).item()

    forgetful = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    mended = partial(forgetful, context_fn=partial(recomputing.same_random_numbers, torch))
    assert gradient(mended) == gradient(lambda layer, values: layer(values)) != gradient(forgetful)
