"""Who writes what, and tensors of every kind to a file and back. The library safetensors is the judge."""

import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import train

import tunerhub
from tunerhub import registry
from tunerhub.distributed import ranks
from tunerhub.engines.pieces import Piece
from tunerhub.errors import RunError, UserError
from tunerhub.runs import shard_plan, shards
from tunerhub.runs.shard_plan import Held
from tunerhub.runs.shard_writing import ShardWriter

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 200)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1000)


def every_kind(device):
    values = torch.randn(7, 31, generator=torch.Generator().manual_seed(0)).to(device) * 20
    dtypes = (torch.uint8, torch.float64, torch.bool, torch.bfloat16, torch.int64, torch.float16, torch.float8_e4m3fn)
    odd = {"transposed": values.t(), "strided": values[:, ::2], "scalar": values[0, 0], "empty": values[:0]}
    return {str(dtype): values.to(dtype) for dtype in dtypes} | odd


def as_bytes(tensors):
    flat = {name: tensor.cpu().contiguous().view(-1) for name, tensor in tensors.items()}
    return {name: (one.shape, one.dtype, flat[name].view(torch.uint8).tolist()) for name, one in tensors.items()}


def in_files():
    return {name: tensor for file in Path().glob("weights-*") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_of_every_kind_are_written_and_read_in_place(device):
    tensors = every_kind(device)
    items = [*((name, Piece.whole(tensor)) for name, tensor in tensors.items()), ("count", 3)]
    written = ShardWriter(Path(), Path()).write("weights", items)
    assert as_bytes(in_files()) == as_bytes(tensors)
    assert written.plain == {"count": 3} and len(set(written.files.values())) > 3
    blank = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    assert not blank["transposed"].is_contiguous()
    shards.Shards(Path(), "weights").fill({name: Piece.whole(tensor) for name, tensor in blank.items()})
    assert as_bytes(blank) == as_bytes(tensors)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit", "paged_adamw_8bit", "adamw_bf16"])
def test_a_resume_puts_back_what_the_optimizer_held_and_where(llama, chats, device, optimizer, monkeypatch):
    monkeypatch.setattr(shards, "BUFFER_BYTES", 1 << 14)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    seen = []

    @tunerhub.register("hooks", "looking")
    class Looking(tunerhub.Hook):
        def before_train(self, run):
            state = run.engine.optimizer.state
            held = {(name, key): one for name, own in run.engine.trained.items() for key, one in state[own].items()}
            tensors = (held | run.engine.trained).items()
            seen.append({name: one.detach().clone() if torch.is_tensor(one) else one for name, one in tensors})

        after_last_step = before_train

    cfg = {"tuner.type": "full", "train.optimizer.type": optimizer, "train.device": device, "train.hooks.looking": {}}
    cfg["model.dtype"] = "bf16" if optimizer == "adamw_bf16" else "auto"
    train(llama, chats, cfg, {"train.max_steps": 2})
    assert train(llama, chats, cfg, {"train.max_steps": 3}, resume=True).steps == 3
    start, saved, resumed, _ = seen
    assert len(saved) > 3 * len(start)
    torch.testing.assert_close(resumed, saved, rtol=0, atol=0)


def test_a_trainers_state_that_is_no_tensor_is_refused_and_not_dropped(llama, chats):
    @tunerhub.register("trainers", "counting")
    class Counting(registry.resolve("trainers", "sft")):
        def state_dict(self):
            return {"count": 3}

    with pytest.raises(RunError, match="must return tensors, but has other values for count"):
        train(llama, chats, {"trainer.type": "counting"})


def test_a_piece_may_be_saved_wider_than_it_is_held():
    held = torch.randn(5, 40).bfloat16()
    ShardWriter(Path(), Path()).write("weights", [("a", Piece(held.shape, 0, held, torch.float32))])
    assert as_bytes(in_files()) == as_bytes({"a": held.float()})


def test_any_run_of_values_is_read_into_any_precision():
    whole = torch.randn(9, 33)
    save_file({"before": torch.ones(3), "whole": whole}, "weights-00001.safetensors")
    for start, stop in ((0, 1), (5, 290), (296, 297), (297, 297)):
        values = torch.zeros(stop - start, dtype=torch.bfloat16)
        shards.Shards(Path(), "weights").fill({"whole": Piece(whole.shape, start, values)})
        assert torch.equal(values, whole.flatten()[start:stop].bfloat16())


def test_a_tensor_of_another_shape_is_refused():
    save_file({"a": torch.ones(2, 3)}, "weights-00001.safetensors")
    with pytest.raises(UserError, match=r"a is \(2, 3\) in the checkpoint, but \(3, 2\) now"):
        shards.Shards(Path(), "weights").fill({"a": Piece.whole(torch.zeros(3, 2))})


@pytest.mark.parametrize("seed", range(20))
def test_a_writer_gets_each_value_once_however_the_ranks_cut_and_copy(seed, monkeypatch):
    draw = random.Random(seed)
    parts, copies = draw.randint(1, 5), draw.randint(1, 3)
    size = parts * copies
    monkeypatch.setattr(ranks, "size", lambda: size)
    counts = {f"w{number}": draw.randint(0, 200) for number in range(30)}
    spans = [{} for _ in range(size)]
    for name, count in counts.items():
        cuts = list(pairwise([0, *sorted(draw.randint(0, count) for _ in range(parts - 1)), count]))
        for rank, own in enumerate(spans):
            own[name] = range(*cuts[rank % parts])
    held = [{name: Held((counts[name],), torch.float32, span) for name, span in own.items()} for own in spans]
    writers = sorted({0, *draw.sample(range(size), draw.randint(1, size))})
    planned = shard_plan.plan("weights", held, writers, 1000)
    arrived = {name: [] for name in counts}
    for shard in planned:
        assert shard.writer in writers and sum(tensor.nbytes for tensor in shard.tensors.values()) <= 1000
        for source in range(size):
            for stretch in shard.stretches_from(source, spans[source]):
                arrived[stretch.name] += stretch.span
    assert {name: sorted(values) for name, values in arrived.items()} == {n: [*range(c)] for n, c in counts.items()}
    assert sorted(name for shard in planned for name in shard.tensors) == sorted(counts)


@pytest.mark.parametrize("second", [range(5, 8), range(3, 8), range(4, 7), range(4, 9)])
def test_pieces_with_a_gap_or_an_overlap_are_not_saved(second):
    held = [{"a": Held((2, 4), torch.float32, span)} for span in (range(4), second)]
    with pytest.raises(RunError, match="pieces of a don't make up one tensor"):
        shard_plan.plan("weights", held, [0], 1000)
