import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from launching import ON_RANKS, TORCHRUN, completed, started
from local_vllm import Vllm
from sampled_support import (
    Recording,
    all_log_probs,
    grpo,
    log_probs,
    prompts,
    stock,
    talkative_model,
    textbook_divergence,
    textbook_grpo_loss,
)
from support import PLAIN_SGD, load, metrics, summary, train, weight_gap, write_rows

import tunerhub
from tunerhub import RunError, UserError, owned
from tunerhub.build.builder import Builder
from tunerhub.samplers import vllm_server

ROWS = prompts(6)[1:3] * 2
SMALL = PLAIN_SGD | {"train.batch_size": 2}
QUICK = SMALL | {"tuner.target_modules": ["v_proj"]}
KEY = "k3y-of-the-server"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkative_model(tmp_path_factory.mktemp("talkative"))


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr(vllm_server, "PAUSES", (0,))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with Vllm(model) as running:
        yield running


@pytest.fixture
def recorded():
    tunerhub.register("hooks", "recording")(Recording)
    return {"train.hooks.recording": {}}


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Builder, "load_model", lambda *_, **__: pytest.fail("the weights were loaded"))


@pytest.fixture(scope="module")
def undisturbed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as patch, Vllm(model) as running:
        patch.setenv("XDG_CACHE_HOME", str(folder / ".cache"))
        trained = load(run(model, running, work_dir=folder / "run").model_dir)
    assert any(weight.abs().max() > 1e-3 for name, weight in trained.named_parameters() if "lora_B" in name)
    return trained


def on(server, **options):
    return {"type": "vllm", "url": server.url} | options


def quick(server, **options):
    return QUICK | grpo(group_size=2, max_new_tokens=4, sampler=on(server, **options))


def run(model, server, *settings, work_dir="run", resume=False, **options):
    return train(model, ROWS, quick(server, **options), *settings, work_dir=work_dir, resume=resume)


def leftovers():
    return [path.name for path in Path().rglob("*tunerhub-" + "?" * 32 + "*")]


def count(server, route):
    return sum(asked == route for asked, _ in server.requests)


def steps_on(server, expected):
    """Each step's samples, and the server's model, which must have the textbook's adapter. Then it updates that."""
    optimizer = torch.optim.SGD([weight for weight in expected.parameters() if weight.requires_grad], lr=0.1)
    for lines, (name, served) in zip(Recording.steps, server.loaded, strict=True):
        samples = [(line["prompt_ids"], line["completion_ids"]) for line in lines]
        assert sorted(samples) == sorted((prompt, ids) for by, prompt, ids in server.drawn if by == name)
        own = dict(expected.named_parameters())
        assert all(torch.allclose(one, own[key], atol=1e-5) for key, one in served.named_parameters() if "lora_" in key)
        yield lines, samples, served
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "mode"), [(1.0, "raw_logprobs"), (0.7, "processed_logprobs")])
def test_each_step_samples_from_its_adapter_and_corrects_as_the_textbook(model, server, recorded, temperature, mode):
    server.logprobs_mode = mode
    server.disturb(0.01)
    nodes = grpo(sampler=on(server), temperature=temperature, max_correction=1.02, group_size=3)
    result = train(model, ROWS, SMALL, nodes, recorded)
    expected, all_ratios = stock(model, lora=True), []
    for (lines, samples, served), logged in zip(steps_on(server, expected), metrics(), strict=True):
        now = [log_probs(expected, *sample, temperature) for sample in samples]
        old = [values.detach() for values in now]
        theirs = [log_probs(served, *sample, temperature).detach() for sample in samples]
        ratios = [(ours - drawn).exp() for ours, drawn in zip(old, theirs, strict=True)]
        advantages, weights = [line["advantage"] for line in lines], [ratio.clamp(max=1.02) for ratio in ratios]
        loss = textbook_grpo_loss(now, old, old, advantages, nodes["trainer"], corrections=weights)
        loss.backward()
        assert logged["loss"] == pytest.approx(loss.item(), abs=1e-5)
        computed = torch.cat([ratio for ratio, advantage in zip(ratios, advantages, strict=True) if advantage])
        assert logged["sampler_gap"] == pytest.approx(float(computed.log().abs().mean()), abs=1e-5)
        all_ratios += computed.tolist()
    assert min(all_ratios) < 0.98 < 1.03 < max(all_ratios)
    assert weight_gap(load(result.model_dir), expected) < 1e-5 < 1e-3 < weight_gap(expected, stock(model, lora=True))
    ends = {
        (line["finished"], line["completion_ids"][-1] in expected.generation_config.eos_token_id)
        for lines in Recording.steps
        for line in lines
    }
    assert ends == {(True, True), (False, False)}
    assert len({body["seed"] for route, body in server.requests if route == "completions"}) == 12
    assert (server.adapters, leftovers()) == ({}, [])


@pytest.mark.slow
def test_distill_learns_from_the_servers_samples(model, server, recorded):
    teacher = talkative_model("teacher", seed=1)
    nodes = {"trainer": {"type": "distill", "teacher": str(teacher), "max_new_tokens": 6, "sampler": on(server)}}
    result = train(model, [{key: row[key] for key in ("system", "question")} for row in ROWS], SMALL, nodes, recorded)
    expected, teacher = stock(model, lora=True), stock(teacher).requires_grad_(False)
    for _, samples, _ in steps_on(server, expected):
        both = [torch.cat([all_log_probs(each, *sample) for sample in samples]) for each in (expected, teacher)]
        (textbook_divergence(*both, "forward") / len(both[0])).backward()
    assert weight_gap(load(result.model_dir), expected) < 1e-5 < 1e-3 < weight_gap(expected, stock(model, lora=True))


def test_rsloras_scale_reaches_the_server_and_its_own_stop_tokens_do_not_count(model, server):
    server.base.generation_config.eos_token_id = list(range(server.base.config.vocab_size))
    run(model, server, {"tuner.rslora": True}, max_gap=1e-4)
    assert max(len(ids) for _, _, ids in server.drawn) == 4


def test_a_sample_ends_at_the_models_last_position(server):
    short = talkative_model("short", max_position_embeddings=48)
    server.max_model_len = 48
    train(short, [{"input_ids": [5] * 46, "level": 1}] * 2, quick(server))
    assert {body["max_tokens"] for route, body in server.requests if route == "completions"} == {2}


@pytest.mark.slow
def test_a_quantised_base_is_within_its_own_tolerance(model, server):
    run(model, server, {"tuner.type": "qlora"})
    assert 0.1 < max(row["sampler_gap"] for row in metrics()) < 0.6


def test_another_base_is_not_trained_on(model, server):
    server.base = stock(talkative_model("other", seed=1))
    with pytest.raises(RunError, match=r"differ from the model's by .* another base model"):
        run(model, server)
    assert (metrics(), server.adapters, leftovers()) == ([], {}, [])


def test_an_ignored_adapter_is_noticed_once_it_matters(model, server):
    server.ignores_adapters = True
    with pytest.raises(RunError, match="ignores the adapter"):
        run(model, server, {"train.optimizer.lr": 3})
    assert len(metrics()) == 1


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ({"tuner": {"type": "full"}}, "tuner.type = 'full'"),
        ({"tuner.dora": True}, "tuner.dora"),
        ({"tuner.modules_to_save": ["norm"]}, "tuner.modules_to_save"),
        ({"tuner.target_modules": ["v_proj", "lm_head"]}, "'lm_head' in tuner.target_modules"),
        ({"preprocessor.plugins.special_tokens.add": ["<new>"]}, r"embedding rows \('<new>'\)"),
        ({"preprocessor.plugins.special_tokens.train": ["<|im_start|>"]}, "embedding rows"),
        ({"trainer.temperature": 2.5}, "trainer.temperature = 2.5"),
        ({"trainer.temperature": 0.001}, "trainer.temperature = 0.001"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name(model, server, no_weights, nodes, message):
    with pytest.raises(UserError, match=f"'vllm' can't be used with .*{message}"):
        train(model, ROWS, grpo(sampler=on(server)), nodes)


def test_rows_that_show_only_in_the_weights_are_refused_before_the_first_step(model, server, monkeypatch):
    monkeypatch.setattr("tunerhub.models.embeddings.never_trained", lambda *_: [1])
    with pytest.raises(UserError, match="trained embedding rows"):
        run(model, server)
    assert (server.loaded, leftovers()) == ([], [])


@pytest.mark.parametrize(
    ("flags", "temperature", "message"),
    [
        ({"updates_at_runtime": False}, 1, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_model_len": 20}, 1, "context of 20 tokens.*--max-model-len"),
        ({"key": KEY}, 1, "401.*VLLM_API_KEY"),
        ({}, 0.99, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "raw_logits"}, 1, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "processed_logits"}, 0.7, "--logprobs-mode processed_logprobs"),
        ({"models": lambda body: "<html>"}, 1, "does not answer as vLLM does"),
        ({"models": lambda body: {"data": [{"id": "base"}]}}, 1, "does not answer as vLLM does.*max_model_len"),
    ],
)
def test_an_unfit_server_is_refused_with_the_way_out(model, server, no_weights, flags, temperature, message):
    vars(server).update(flags)
    with pytest.raises(UserError, match=message):
        run(model, server, {"trainer.temperature": temperature})


def test_the_url_is_needed_and_must_answer(model, dead_url, no_weights):
    with pytest.raises(UserError, match=r"trainer\.sampler\.url must be set"):
        train(model, ROWS, grpo(sampler={"type": "vllm"}))
    with pytest.raises(UserError, match=f"{dead_url} can't be reached"):
        train(model, ROWS, grpo(sampler={"type": "vllm", "url": dead_url}))


@pytest.mark.parametrize("form", ["http://me:{key}@{host}", "http://{host}/?key={key}", "{host}/{key}"])
def test_a_url_with_a_secret_is_refused_and_not_shown(model, server, no_weights, form):
    with pytest.raises(UserError, match="url must be like") as refusal:
        run(model, server, url=form.format(key=KEY, host=server.url.removeprefix("http://")))
    assert KEY not in str(refusal.value)


def test_a_key_that_cannot_be_sent_is_not_shown(model, server, no_weights):
    with pytest.raises(UserError, match="can't send") as refusal:
        run(model, server, api_key=f"{KEY}\n{KEY}")
    assert KEY not in str(refusal.value)


@pytest.mark.slow
def test_the_key_is_sent_and_never_kept(model, server, monkeypatch, capsys):
    server.key = KEY
    server.faults["completions"] = [None] * 4 + [lambda choice: choice.update(finish_reason=KEY)]
    with pytest.raises(RunError, match=r"\(hidden\)"):
        run(model, server, api_key=KEY, url=f"{server.url}/v1/")
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    assert run(model, server, resume=True).steps == 2
    assert KEY not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_server_may_see_another_folder_under_another_name(model, server):
    Path("shared/theirs").mkdir(parents=True)
    server.mount = ("/mnt/adapters", str(Path("shared").absolute()))
    with pytest.raises(RunError, match=r"No adapter found .*trainer\.sampler\.server_folder"):
        run(model, server, folder="shared")
    run(model, server, folder="shared", server_folder="/mnt/adapters/", resume=True)
    assert [path.name for path in Path("shared").iterdir()] == ["theirs"]


def test_an_adapter_that_the_server_refuses_is_not_sent_again(model, server):
    with pytest.raises(RunError, match="rank 32 is greater than max_lora_rank 16"):
        run(model, server, {"tuner.rank": 32})
    assert count(server, "load_lora_adapter") == 1


@pytest.mark.parametrize(
    "faults",
    [
        {"completions": [429, 500, 503, "drop", "lose"]},
        {"load_lora_adapter": ["drop", 503, "lose"], "unload_lora_adapter": [503]},
        {"completions": [None] * 5 + ["restart"], "load_lora_adapter": [None, None, "lose"]},
    ],
)
def test_what_is_retried_changes_nothing(model, server, undisturbed, faults):
    server.faults.update(faults)
    assert weight_gap(load(run(model, server).model_dir), undisturbed) == 0
    assert not any(server.faults.values())
    assert (server.adapters, leftovers()) == ({}, [])


@pytest.mark.parametrize(("fault", "attempts"), [(503, 3), (404, 3), ("drop", 3), (400, 1), (302, 1)])
def test_retries_are_bounded(model, server, fault, attempts):
    server.faults["completions"] = [fault] * 9
    with pytest.raises(RunError, match="can't be reached" if fault == "drop" else f"with {fault}"):
        run(model, server, concurrency=1, retries=2)
    seeds = [body["seed"] for route, body in server.requests if route == "completions"]
    assert seeds.count(seeds[0]) == attempts


def test_a_request_that_times_out_is_not_made_again(server):
    server.faults["completions"] = ["hang"]
    client = vllm_server.Server(server.url, key="", timeout=0.1, retries=2)
    with pytest.raises(RunError, match=r"in 0\.1 s \(trainer\.sampler\.timeout"):
        client.retrying(lambda: client.ask("completions", {"model": "mine"}))
    assert server.hung_up.wait(60)
    assert count(server, "completions") == 1


@pytest.mark.slow
def test_a_failed_run_resumes_on_another_server(model, server, undisturbed):
    server.faults["completions"] = [None] * 4 + [400]
    with pytest.raises(RunError, match="Failing on purpose"):
        run(model, server)
    with Vllm(model) as other:
        assert weight_gap(load(run(model, other, resume=True, concurrency=1).model_dir), undisturbed) == 0
    assert len(other.loaded) == 1


def with_ids(*ids):
    return lambda choice: choice.update(token_ids=ids, logprobs={"token_logprobs": [-1] * len(ids)})


MALFORMED = {
    "token_ids is None": lambda choice: choice.update(token_ids=None),
    "logprobs is missing": lambda choice: choice.pop("logprobs"),
    "finish_reason is 'abort'": lambda choice: choice.update(finish_reason="abort"),
    "token_logprobs.0 is -9999": lambda choice: choice.update(logprobs={"token_logprobs": [-9999]}),
    "token_logprobs.0 is nan": lambda choice: choice.update(logprobs={"token_logprobs": [float("nan")]}),
    "but 0 log-probabilities": lambda choice: choice.update(logprobs={"token_logprobs": []}),
    "another prompt": lambda choice: choice["prompt_token_ids"].pop(0),
    r"token_ids is \[\]": with_ids(),
    "token_ids.0 is -1": with_ids(-1, 40),
    "has the token 99999": with_ids(99999, 40),
    "goes on after a stop token": with_ids(40, 40),
    "the limit of 4 tokens": with_ids(*[5] * 5),
    "ends after 2 of 4 tokens": with_ids(5, 5),
}


@pytest.mark.slow
def test_a_malformed_reply_is_an_error_that_says_so(model, server):
    training = tunerhub.build_trainer(quick(server) | {"model.name": model}, train_dataset=ROWS)
    server.faults["completions"] = [None] * 4  # A first step, for a checkpoint to go on from.
    for message, edit in MALFORMED.items():
        server.faults["completions"].append(edit)
        with pytest.raises(RunError, match=message):
            training.train()
    assert (server.adapters, leftovers()) == ({}, [])


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server(model, server, undisturbed):
    server.faults["completions"] = [None] * 4 + ["hang"]
    threading.Thread(target=lambda: server.hanging.wait(60) and os.kill(os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(model, server)
    assert server.hung_up.wait(60)
    assert (summary()["status"], server.adapters, leftovers()) == ("stopped", {}, [])
    assert weight_gap(load(run(model, server, resume=True).model_dir), undisturbed) == 0
    assert len(server.loaded) == 3


@pytest.mark.slow
def test_a_resume_removes_what_a_kill_left_and_nothing_of_another_run(model, server, undisturbed, python):
    server.faults["completions"] = [None] * 4 + ["hang"]
    nodes = quick(server, folder="shared") | {"model.name": str(model), "dataset.train": write_rows("rows.jsonl", ROWS)}
    Path("job.json").write_text(json.dumps(nodes | {"train.hooks.checkpoint.interval": 1}))
    with started([python, "-m", "tunerhub", "train", "job.json", "--work-dir", "run"]) as process:
        while not server.hanging.wait(0.1):
            assert process.poll() is None, process.communicate()
        process.kill()
    [left] = server.adapters
    other = run(model, server, work_dir="other", folder="shared")
    assert list(server.adapters) == [left] == [path.name for path in Path("shared").iterdir()]
    assert owned.has_record(Path("shared", left))
    shutil.copytree(Path("shared", left), "shared/copy")
    resumed = tunerhub.train("job.json", work_dir="run", resume=True)
    assert weight_gap(load(resumed.model_dir), undisturbed) == weight_gap(load(other.model_dir), undisturbed) == 0
    assert (server.adapters, leftovers(), os.listdir("shared")) == ({}, [], ["copy"])  # noqa: PTH208


def test_an_adapters_folder_with_someones_file_is_left(model, server):
    def add_file(choice):
        Path("run", server.loaded[0][0], "notes.txt").write_text("mine")

    server.faults["completions"] = [add_file]
    run(model, server)
    assert [file.read_text() for file in Path("run").glob("*/notes.txt")] == ["mine"]


@pytest.mark.slow
def test_two_ranks_under_zero_3_fail_together_and_resume_to_the_same_weights(model, server, undisturbed, python):
    server.faults["completions"] = [None] * 4 + [400]
    zero = {"stage": 3, "config": {"zero_optimization": {"stage3_param_persistence_threshold": 0}}}
    case = {"model": str(model), "data": write_rows("rows.jsonl", ROWS), "work_dir": "run", "resume": True}
    Path("file").touch()
    cases = {"unwritable": {"folder": "file/folder"}, "failing": {}, "resumed": {}}
    cases = {
        name: case | {"cfg": quick(server, **own) | {"train.hooks.deepspeed": zero}} for name, own in cases.items()
    }
    Path("cases.json").write_text(json.dumps(cases))
    status, _, err = completed([sys.executable, *TORCHRUN, "--nproc-per-node=2", ON_RANKS, "cases.json"])
    assert status == 0, err[-4000:]
    for name, outcome in zip(cases, ("could not write", "Failing on purpose", "finished"), strict=True):
        for rank in (0, 1):
            assert outcome in json.loads(Path(f"{name}.{rank}.json").read_text())["outcome"]
    assert weight_gap(load("run/model"), undisturbed) < 1e-5
    assert (len(server.loaded), server.adapters, leftovers()) == (3, {}, [])
