"""The sampler on a CUDA device, with the kernels that real models get."""

import pytest
import torch
from architectures import CASES, HYBRIDS, PACKED
from sampling import LIVELY, answered, branching_prompts, greedy, open_sampler, stock_ids
from transformers import AutoModelForCausalLM

from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.testing import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.1}


@pytest.mark.parametrize("case", [case for case, (*_, path) in CASES.items() if path == PACKED])
def test_greedy_answers_in_fp32_equal_stock_generate_on_the_cpu(case):
    model_type, config, _ = CASES[case]
    folder = tiny_model("model", model_type, **LIVELY, **config)
    sampler = open_sampler(folder, {"model.dtype": "fp32"}, sequences=3, pass_tokens=48)
    samples = [greedy(prompt, 8) for prompt in branching_prompts(5)]
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager" if case == "soft caps" else None)
    assert sampler.path.packed == (case not in HYBRIDS) and sampler.model.device.type == "cuda"
    assert answered(sampler, samples) == [stock_ids(model, sample) for sample in samples]


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
def test_in_16_bits_each_token_is_the_likeliest_but_for_rounding(dtype, tolerance):
    folder = tiny_model("model", "mistral", sliding_window=20, **WIDE)
    sampler, model = open_sampler(folder, {"model.dtype": dtype}), AutoModelForCausalLM.from_pretrained(folder)
    samples = [greedy(prompt, 30) for prompt in branching_prompts(24)]
    answered(sampler, samples)
    assert sampler.path.packed
    for sample in samples:
        logits = model(torch.tensor([sample.tokens[:-1]])).logits[0, -len(sample.ids) :].detach()
        chosen = logits.gather(1, torch.tensor(sample.ids)[:, None])[:, 0]
        assert ((logits.amax(1) - chosen) / logits.std(1)).max() < tolerance


def test_a_seeded_sample_is_the_same_in_any_company():
    sampler = open_sampler(tiny_model("model", **WIDE), {"model.dtype": "fp32"})
    samples = [Sample(Prompt([10]), Decoding(20, 1.0, 0.9), [seed]) for seed in (1, 0, 1, 2)]
    [alone], together = answered(sampler, samples[:1]), answered(sampler, samples[1:])
    assert [ids == alone for ids in together] == [False, True, False]
