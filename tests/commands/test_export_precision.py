"""The default precision of an export keeps what was learnt. `model.dtype: bf16` is what an accelerator defaults to."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import load, train

BF16 = ("--cfg", "model.dtype=bf16")


def dtypes(folder):
    return {tensor.dtype for tensor in load_file(Path(folder, "model.safetensors")).values()}


def test_a_merge_is_widened_if_rounding_would_rival_the_training(cli, llama, chats):
    train(llama, chats, {"train.optimizer.lr": 1e-5})
    status, out, err = cli("export", "run", "--to", "out", "--merge", *BF16)
    assert status == 0 and "a merged model in fp32" in out and "warning" not in err
    torch.testing.assert_close(load("out").state_dict(), load("run/model").merge_and_unload().state_dict())

    asked = ("export", "run", "--to", "narrow", "--merge", "--dtype", "bf16")
    status, _, err = cli(*asked)
    assert status == 1 and "all of training by" in err and not Path("narrow").exists()
    assert cli(*asked, "--tolerance", 0.08)[0] == 0 and dtypes("narrow") == {torch.bfloat16}


def test_a_merge_stays_narrow_if_that_keeps_the_training(cli, llama, chats):
    train(llama, chats, {"train.optimizer.lr": 0.01, "train.max_steps": 3})
    assert cli("export", "run", "--to", "out", "--merge", *BF16)[0] == 0
    assert dtypes("out") == {torch.bfloat16}


@pytest.mark.parametrize("tuner", ["full", "freeze"])
def test_a_whole_model_is_not_rounded_unasked(cli, llama, chats, tuner):
    train(llama, chats, {"tuner.type": tuner})
    assert cli("export", "run", "--to", "out", *BF16)[0] == 0
    torch.testing.assert_close(load("out").state_dict(), load("run/model").state_dict(), atol=0, rtol=0)


def test_a_device_without_bf16_does_not_turn_a_bf16_model_into_fp16(cli, llama, chats, monkeypatch):
    base = shutil.copytree(llama, "base")
    load(llama).bfloat16().save_pretrained(base)
    train(base, chats, {"train.optimizer.lr": 0.01, "train.max_steps": 3})
    monkeypatch.setattr("tunerhub.build.builder.choose_dtype", lambda *_: torch.float16)
    assert cli("export", "run", "--to", "out", "--merge")[0] == 0
    assert dtypes("out") == {torch.bfloat16}
