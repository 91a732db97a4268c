"""However samples are batched, each gets the answer that stock `generate` gives its prompt alone."""

import random
import shutil

import pytest
import torch
from architectures import CASES, HYBRIDS, PACKED
from sampling import LIVELY, answered, branching_prompts, greedy, open_sampler, passes_of, stock_ids
from support import chat, load, train
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from tunerhub.commands.chat import ChatSession
from tunerhub.errors import UserError
from tunerhub.generation import attention, cache
from tunerhub.generation.samples import Decoding, Prompt, Sample
from tunerhub.testing import tiny_model

TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # Keys and values, in 2 layers, of 2 heads of 8 fp32 numbers.


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("lively"), **LIVELY)


@pytest.fixture(scope="module")
def stock(lively):
    return load(lively)


@pytest.mark.parametrize("case", CASES)
def test_greedy_answers_equal_stock_generate(case):
    model_type, config, path = CASES[case]
    folder = tiny_model("model", model_type, **LIVELY, **config)
    sampler = open_sampler(folder, sequences=3, pass_tokens=48, keys_a_call=100)
    passes = passes_of(sampler.model)
    # They end before and after the windows and chunks, and the last passes the 60 tokens where long RoPE begins.
    samples = [greedy(prompt, 3 + 2 * number) for number, prompt in enumerate(branching_prompts(5))]
    samples.append(greedy(list(range(10, 65)), 10))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager" if case == "soft caps" else None)
    assert answered(sampler, samples) == [stock_ids(model, sample) for sample in samples]
    assert len({token for sample in samples for token in sample.ids}) > len(samples)
    is_packed = len(passes) < sum(len(sample.ids) for sample in samples) and {rows for rows, _ in passes} == {1}
    assert is_packed == ((path == PACKED and case not in HYBRIDS) or case == "long rope")


def test_an_encoder_decoder_answers_in_padded_batches():
    folder = tiny_model("model", "t5", initializer_factor=5.0)
    sampler, model = open_sampler(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    rows = set()
    sampler.model.lm_head.register_forward_pre_hook(lambda _, given: rows.add(len(given[0])))
    start = [model.config.decoder_start_token_id]
    samples = [Sample(Prompt(prompt, start), Decoding(6)) for prompt in branching_prompts(5)]
    assert answered(sampler, samples) == [stock_ids(model, sample) for sample in samples]
    assert rows == {5}


@pytest.mark.parametrize(
    "cfg",
    [
        {"tuner.type": "lora", "preprocessor.plugins.special_tokens.add": ["<new>"]},
        pytest.param({"tuner": {"type": "lora", "dora": True}}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_answers_as_under_stock_peft(lively, stock, cfg):
    result = train(lively, [chat("one <new>", "<new> two")], {"train.optimizer.lr": 0.05, "train.max_steps": 2}, cfg)
    sampler, model = open_sampler("run", pass_tokens=16), load(result.model_dir)
    samples = [greedy(prompt, 6) for prompt in branching_prompts(4)]
    assert answered(sampler, samples) == [stock_ids(model, sample) for sample in samples]
    assert sampler.path.packed and samples[0].ids != stock_ids(stock, samples[0])


def test_a_prefix_is_computed_once_and_nothing_is_padded(lively):
    sampler = open_sampler(lively)
    passes = passes_of(sampler.model)
    samples = [greedy([*range(10, 110), 200 + number, 7], 2 + number) for number in range(6)]
    answered(sampler, samples)
    assert sum(tokens for _, tokens in passes) == 100 + sum(2 + len(sample.ids) - 1 for sample in samples)


def test_a_waiting_sample_joins_as_soon_as_another_ends(lively):
    sampler = open_sampler(lively, sequences=2)
    passes = passes_of(sampler.model)
    samples = [greedy([10], 12), *(greedy([20 + number], 3) for number in range(4))]
    assert list(sampler.as_completed(samples)) == [*samples[1:4], samples[0], samples[4]]
    assert passes == [(1, 2)] * 12


def test_a_chat_computes_only_what_a_turn_adds(lively):
    session = ChatSession(str(lively), [], Decoding(1))
    passes = passes_of(session.sampler.model)
    session.ask("the quick brown fox " * 20)
    before = len(session.preprocessor.prompt_ids(session.messages[:1]))
    session.ask("and the dog")
    after = len(session.preprocessor.prompt_ids(session.messages[:3]))
    assert passes == [(1, before), (1, after - before)]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_cache_and_samples_that_come_and_go_change_no_answer(lively, stock, monkeypatch, seed):
    monkeypatch.setattr(cache, "KEPT_TOKENS", 20)
    rng = random.Random(seed)
    sampler = open_sampler(lively, sequences=5, pass_tokens=rng.choice((7, 30)), cache_bytes=110 * TOKEN_BYTES)
    monkeypatch.setattr("tunerhub.generation.packed.HEADROOM", 0)  # So that running samples have to wait again.
    samples = [greedy(prompt, rng.randint(1, 20)) for prompt in branching_prompts(16, seed)]
    to_come, ended = samples[:], []
    while to_come or sampler.is_busy:
        if to_come and rng.random() < 0.6:
            sampler.add(to_come.pop())
        if rng.random() < 0.1:
            rng.choice(samples).cancel()
        ended += sampler.step()
    assert len(ended) == len(samples) and sum(sample.end != "cancelled" for sample in samples) >= 8
    for sample in samples:
        expected = stock_ids(stock, sample)
        assert sample.ids == (expected[: len(sample.ids)] if sample.end == "cancelled" else expected)


def test_memory_does_not_grow_with_the_number_of_prompts(lively, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_TOKENS", 50)
    sampler, taken = open_sampler(lively, sequences=4), []

    def samples():
        for number in range(200):
            taken.append(number)
            yield greedy([5 + number] * 10, 2)

    for done, _ in enumerate(sampler.as_completed(samples())):
        assert len(taken) <= done + 20
    assert max(map(len, sampler._packed.cache._states)) < 1.5 * (50 + 4 * 11)


@pytest.mark.parametrize("packing", ["auto", "off"])
def test_a_seeded_sample_is_the_same_in_any_company(lively, packing):
    def drawn(seed):
        return Sample(Prompt([10, 11, 12]), Decoding(12, temperature=1.5, top_p=0.9), seed)

    sampler = open_sampler(lively, {"train.packing": packing})
    [alone] = answered(open_sampler(lively), [drawn((7, 1))])
    state = torch.get_rng_state()
    others = answered(sampler, [drawn((7, 0)), drawn(None), greedy([10, 11, 13], 12), drawn((7, 1)), drawn(None)])
    assert others.pop(3) == alone
    assert len({tuple(ids) for ids in (alone, *others)}) == 5
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("packing", ["auto", "off"])
def test_a_stop_token_or_the_listener_ends_a_sample(lively, stock, packing):
    whole = stock_ids(stock, greedy([10, 20, 30], 8))
    assert whole[4] not in whole[:4]
    folder = shutil.copytree(lively, "model")
    GenerationConfig(eos_token_id=[whole[4]]).save_pretrained(folder)
    sampler = open_sampler(folder, {"train.packing": packing})
    stopped, heard = greedy([10, 20, 30], 8), []
    stopped.listener = lambda sample: heard.append((len(sample.ids), sample.end))
    cancelled = Sample(
        Prompt([10, 20, 30]), Decoding(8), listener=lambda sample: len(sample.ids) == 2 and sample.cancel()
    )
    assert answered(sampler, [stopped, cancelled]) == [whole[:5], whole[:2]]
    assert heard == [(1, None), (2, None), (3, None), (4, None), (5, "stop")] and stopped.answer_ids == whole[:4]


@pytest.mark.parametrize("packing", ["auto", "off"])
def test_an_answer_ends_where_the_models_positions_do(packing):
    folder = tiny_model("model", "gpt2", max_position_embeddings=20, **LIVELY)
    sampler = open_sampler(folder, {"train.packing": packing})
    samples = [greedy([5] * length, 9) for length in (3, 18, 20, 21, 0)] + [greedy([10**6], 9)]
    assert [len(ids) for ids in answered(sampler, samples)] == [9, 3, 1, 0, 0, 0]
    assert [sample.end for sample in samples[:3]] == ["length"] * 3
    assert [sample.error for sample in samples[3:]] == [
        "the prompt has 21 tokens, but the model was made for 20.",
        "the prompt is empty.",
        f"the prompt has the token 1000000, but the model has only {sampler.model.config.vocab_size}.",
    ]
    with pytest.raises(UserError, match="empty"):
        sampler.add(greedy([], 1))


@pytest.mark.parametrize("packing", ["auto", "off"])
def test_out_of_memory_makes_batches_smaller_and_fails_only_what_cannot_fit(lively, stock, packing):
    sampler = open_sampler(lively, {"train.packing": packing})

    def refuse(module, given):
        if given[0].shape[:2].numel() > 50 or 299 in seen[-1]:
            raise torch.OutOfMemoryError

    seen = []
    sampler.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    sampler.model.model.layers[1].register_forward_pre_hook(refuse)
    samples = [greedy([number] * 20, 4) for number in (10, 11, 299, 12, 13)]
    answered(sampler, samples)
    assert samples.pop(2).error == "the device ran out of memory for this prompt of 20 tokens."
    assert [sample.ids for sample in samples] == [stock_ids(stock, sample) for sample in samples]


def test_an_interrupted_pass_leaves_nothing_half_written(lively, stock):
    sampler = open_sampler(lively)

    def interrupt(module, given):
        raise KeyboardInterrupt

    with sampler.model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        answered(sampler, [greedy(list(range(10, 30)), 5)])
    again = greedy(list(range(10, 35)), 5)
    assert not sampler.is_busy and answered(sampler, [again]) == [stock_ids(stock, again)]
    assert sampler.model.config._attn_implementation == stock.config._attn_implementation


def test_a_lone_prompt_is_read_in_smaller_passes_and_the_limits_come_back(lively, stock):
    sampler, sample = open_sampler(lively), greedy(list(range(10, 310)), 3)

    def refuse(module, given):
        if given[0].shape[1] > 100:
            raise torch.OutOfMemoryError

    with sampler.model.model.layers[1].register_forward_pre_hook(refuse):
        assert answered(sampler, [sample]) == [stock_ids(stock, sample)]
    passes = passes_of(sampler.model)
    answered(sampler, [greedy([7] * 300, 1)])
    assert passes == [(1, 300)]


def test_samples_are_batched_until_long_rope_begins():
    model_type, config, _ = CASES["long rope"]
    folder = tiny_model("model", model_type, **LIVELY, **config)
    sampler, samples = open_sampler(folder), [greedy([10 + number] * (50 + number), 14) for number in range(3)]
    passes = passes_of(sampler.model)
    assert answered(sampler, samples) == [stock_ids(load(folder), sample) for sample in samples]
    assert passes[:3] == [(1, 153), (1, 3), (1, 3)]


@pytest.mark.parametrize("packing", ["auto", "off"])
def test_logits_that_are_not_finite_fail_their_sample_alone(lively, stock, packing):
    sampler = open_sampler(lively, {"train.packing": packing})
    sampler.model.get_input_embeddings().weight.data[299] = torch.nan
    fine, broken = greedy([10, 11], 3), [Sample(Prompt([299, 5]), Decoding(3, heat, 0.9)) for heat in (0.0, 1.0)]
    assert answered(sampler, [*broken, fine]) == [[], [], stock_ids(stock, fine)]
    assert all("not finite" in sample.error for sample in broken)


def test_cached_attention_that_is_wrong_on_this_device_is_not_used(lively, stock, monkeypatch, capsys):
    unmasked = attention.Block.bias
    monkeypatch.setattr(attention.Block, "bias", lambda *given: unmasked(*given).zero_())
    sampler, samples = open_sampler(lively), [greedy(prompt, 4) for prompt in branching_prompts(3)]
    assert "plain path in place of cached attention" in capsys.readouterr().err
    assert answered(sampler, samples) == [stock_ids(stock, sample) for sample in samples]
