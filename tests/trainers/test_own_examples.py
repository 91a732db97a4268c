"""A plugin's trainer makes its examples just before the update, by public names alone; and others stay as they are."""

import json
import math
from pathlib import Path

import pytest
import torch
from sampled_support import log_probs, prompt_ids, prompts, stock, stock_sample, talkative_model
from support import PLAIN_SGD, load, metrics, train, weight_gap, write_rows
from transformers import AutoTokenizer

import tunerhub


class LikeliestOfThree(tunerhub.Trainer):
    """Cross-entropy on the sample that the model, as the run began, finds likeliest."""

    reads = "prompts"
    keeps_start = True

    def new_tokens(self, rows):
        return 4

    def examples_for(self, rows, step, policy):
        asked = [tunerhub.Prompt(row.input_ids.tolist()) for row in rows]
        decoding = tunerhub.Decoding(max_new_tokens=4, temperature=1.0)
        samples = [
            tunerhub.Sample(prompt, decoding, seed=(policy.seed, step, row, number))
            for row, prompt in enumerate(asked)
            for number in range(3)
        ]
        policy.generate(samples)
        examples = [tunerhub.Example(sample.tokens, [-100] * len(sample.prompt.ids) + sample.ids) for sample in samples]
        with policy.as_it_began():
            means = torch.stack([scores.mean() for scores in policy.score(examples)]).view(-1, 3)
        best = [examples[3 * row + number] for row, number in enumerate(means.argmax(1).tolist())]
        return tunerhub.Prepared(best, {"best_mean": float(means.amax(1).mean())})

    def loss(self, scores):
        return -scores.log_probs.sum()


def test_a_plugin_learns_from_its_own_samples():
    tunerhub.register("trainers", "likeliest")(LikeliestOfThree)
    folder, rows = talkative_model("model"), prompts(8)
    result = train(folder, rows, PLAIN_SGD, {"trainer": "likeliest", "tuner": "full"})
    model, start, tokenizer = stock(folder), stock(folder), AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, some in enumerate((rows[:4], rows[4:]), 1):
        chosen = []
        for group, row in enumerate(some):
            prompt = prompt_ids(tokenizer, row)
            drawn = [stock_sample(model, prompt, (42, step, group, number), 4) for number in range(3)]
            best = max(drawn, key=lambda ids, prompt=prompt: log_probs(start, prompt, ids).mean())
            chosen.append(log_probs(model, prompt, best))
        torch.cat(chosen).mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert weight_gap(load(result.model_dir), model) < 1e-5
    assert all(row["best_mean"] < 0 for row in metrics())


def test_a_plugins_own_options_named_rewards_and_sampler_stay_its_own(llama, chats, cli):
    @tunerhub.register("trainers", "scaled")
    class Scaled(tunerhub.Trainer):
        class Options(tunerhub.Trainer.Options):
            rewards: list[float]
            sampler: str

        def loss(self, scores):
            return -scores.log_probs.sum() * self.options.rewards[0]

    data = write_rows("chats.jsonl", chats)
    nodes = ["trainer={type: scaled, rewards: [2.0], sampler: mine}", "train.hooks.report=null"]
    assert cli("train", "--model", llama, "--data", data, "--work-dir", "run", "--cfg", *nodes)[0] == 0
    shown = json.loads(cli("eval", "run", "--data", data, "--json")[1])["metrics"]
    assert shown["loss"] == pytest.approx(2 * math.log(shown["perplexity"]))


def test_the_baseline_imports_no_tuner_that_only_the_run_names(llama, chats, cli):
    data = write_rows("chats.jsonl", chats)
    first = train(llama, data, work_dir="first")
    train(llama, data, {"tuner.init_from": str(first.model_dir)})
    Path("marking.py").write_text("open('imported', 'w').close()")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("type: lora", "type: marking.py:Tuner"))
    status, _, err = cli("eval", "run", "--data", data, "--baseline")
    assert status == 2 and "never imports" in err and not Path("imported").exists()
