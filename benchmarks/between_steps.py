"""How long a GPU would stand idle in each step: from the host's first read of a result to the next forward pass.

The model has the 32 layers of an 8B one but is narrow, so that the time is Python's. See docs/benchmarks.md.
"""

import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import torch

import tunerhub
from tunerhub.cpu import products
from tunerhub.testing import tiny_model


def main() -> None:
    read_at: list[float] = []
    idle: list[float] = []
    read = torch.Tensor.__float__

    def reading(tensor: torch.Tensor) -> float:
        read_at.append(time.thread_time())
        return read(tensor)

    def starting(*_: Any) -> None:
        if read_at:
            idle.append(time.thread_time() - read_at[0])
            read_at.clear()

    torch.set_num_threads(1)
    products.are_slow = lambda: False  # As for a model on a GPU.
    rows = [{"input_ids": [5 + at % 200, 7, 8, 9]} for at in range(640)]
    with tempfile.TemporaryDirectory() as folder:
        hooks = {"report": None, "checkpoint": None}
        cfg = {"train": {"device": "cpu", "optimizer.fused": True, "work_dir": f"{folder}/run", "hooks": hooks}}
        model = tiny_model(f"{folder}/model", num_hidden_layers=32)
        trainer = tunerhub.build_trainer(cfg, model=model, train_dataset=rows)
        trainer.model.register_forward_pre_hook(starting)
        with mock.patch.object(torch.Tensor, "__float__", reading):
            trainer.train()
    print(f"{statistics.median(idle) * 1e3:.1f} ms of the processor's time, the median of {len(idle)} steps")


if __name__ == "__main__":
    main()
