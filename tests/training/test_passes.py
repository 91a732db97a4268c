"""Threads and a shared prefix change how an update is computed, and not what it comes to."""

import threading
import time

import pytest
import torch
from support import PLAIN_SGD, behind_one_prefix, chat, load, metrics, summary, textbook, train, weight_gap

import tunerhub
from tunerhub.cpu.threads import Gradients, side_by_side


@pytest.fixture
def rows(chats):
    return behind_one_prefix(chats[:8])


@pytest.mark.parametrize("tuner", ["lora", "full"])
@pytest.mark.parametrize(("threads", "budget"), [(1, 120), (2, 200), (3, 240)])
def test_the_update_is_the_textbooks(llama, rows, divided, tuner, threads, budget):
    torch.set_num_threads(threads)
    cfg = {"tuner": tuner, "train.batch_size": 8, "train.max_epochs": 2, "train.micro_batch_tokens": budget}
    result = train(llama, rows, PLAIN_SGD, cfg)
    stock, history = textbook(llama, rows, epochs=2, batch_size=8, lora=tuner == "lora")
    assert all(work.prefix and len(work.queues) == threads and len(work.queues[0]) > 1 for work in divided)
    assert weight_gap(load(result.model_dir), stock) < 1e-5
    assert [one for row in metrics() for one in (row["loss"], row["grad_norm"])] == pytest.approx(
        [one for step in history for one in step], rel=1e-5
    )
    assert torch.get_num_threads() == threads


def test_a_long_prefix_is_computed_once_in_passes_that_could_not_hold_it_all(llama):
    rows = [chat(f"{word} dog", "one two three", system="the fox " * 60) for word in "abcdefgh"]
    computed = []
    for tokens in (4096, 170):
        train(llama, rows, PLAIN_SGD, {"train.batch_size": 8, "train.micro_batch_tokens": tokens}, work_dir=str(tokens))
        computed.append(summary(str(tokens))["computed_tokens"])
    assert computed[0] > 200 and computed[1] < 1.1 * computed[0]


def test_the_result_does_not_depend_on_which_thread_is_slower(llama, rows, divided, monkeypatch):
    own, results = Gradients.backward, []
    for slow in (True, False):

        def backward(gradients, loss, slow=slow):
            time.sleep(0.05 * (slow == (threading.current_thread() is threading.main_thread())))
            own(gradients, loss)

        monkeypatch.setattr(Gradients, "backward", backward)
        cfg = {"train.batch_size": 8, "train.micro_batch_tokens": 240, "train.max_epochs": 2}
        results.append(load(train(llama, rows, PLAIN_SGD, cfg, work_dir=str(slow)).model_dir))
    assert weight_gap(*results) == 0 and len(divided[0].queues) == 2


def test_evaluation_in_threads_gives_the_plain_paths_figures(llama, rows, divided):
    for packing in ("on", "off"):
        cfg = {"train.packing": packing, "train.hooks.evaluation.metrics": ["loss", "token_accuracy"]}
        train(llama, rows[:4], PLAIN_SGD, cfg, val=rows, work_dir=packing)
    assert metrics("on", "eval_loss")[0] == pytest.approx(metrics("off", "eval_loss")[0], abs=1e-5)


def test_dropout_differs_between_passes_and_between_steps(llama):
    cfg = {"tuner.dropout": 0.5, "train.packing": "off", "train.micro_batch_tokens": 1, "train.max_epochs": 2}
    trainer = tunerhub.build_trainer(PLAIN_SGD | cfg, model=llama, train_dataset=[chat("one", "two")] * 2)
    dropout, masks = next(module for module in trainer.model.modules() if isinstance(module, torch.nn.Dropout)), []
    dropout.register_forward_hook(lambda module, given, output: masks.append(str((output == 0).tolist())))
    trainer.train()
    assert len(masks) == len(set(masks)) == 4


class Counting(tunerhub.Trainer):
    def loss(self, scores):
        return -scores.log_probs.sum()


@pytest.mark.parametrize("change", ["dropout", "int8", "trainer", "hook", "gradient hook"])
def test_what_may_keep_state_or_is_random_stays_in_one_thread(llama, rows, divided, change):
    tunerhub.register("trainers", "counting")(Counting)
    nodes = {
        "dropout": {"tuner.dropout": 0.1},
        "int8": {"tuner": {"type": "qlora", "bits": 8}},
        "trainer": {"trainer.type": "counting"},
    }
    cfg = PLAIN_SGD | {"model.name": str(llama)} | nodes.get(change, {})
    trainer = tunerhub.build_trainer(cfg, train_dataset=rows[:4])
    if change == "hook":
        trainer.model.get_input_embeddings().register_forward_hook(lambda *given: None)
    if change == "gradient hook":
        next(one for one in trainer.model.parameters() if one.requires_grad).register_hook(lambda gradient: None)
    trainer.train()
    assert [len(work.queues) for work in divided] == [1]


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_a_thread_reaches_the_caller_and_stops_the_others(divided, failing):
    done = []

    def work(item, backward):
        if item // 1000 == failing:
            raise ValueError("in a thread")
        time.sleep(0.01)
        done.append(item)

    with pytest.raises(ValueError, match="in a thread"):
        side_by_side([range(1000), range(1000, 2000)], work, [], 1.0)
    assert len(done) < 1000 and torch.get_num_threads() == 2
