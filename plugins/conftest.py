"""What the plugins' tests share. Each has miniature checkpoints in tests/data, with the publisher's ids and logits."""

import json
import shutil
from pathlib import Path

import pytest

import tunerhub
from tunerhub.cli import main


class Miniature:
    def __init__(self, folder, capsys):
        from safetensors.torch import load_file  # Or parallel workers would wait for their parent to import torch.

        self.folder, self._capsys = folder, capsys
        self.expected = json.loads((folder / "expected.json").read_text())
        self.tensors = load_file(folder / "expected.safetensors")

    def logit_gap(self, model):
        found = [model(input_ids=self.tensors[f"input_ids_{at}"]).logits.detach() for at in (0, 1)]
        return max(float((one - self.tensors[f"logits_{at}"]).abs().max()) for at, one in enumerate(found))

    def load(self, cfg=None):
        return tunerhub.load_model(self.folder, cfg)

    def edit(self, file, **changes):
        """None removes a key."""
        stored = json.loads((self.folder / file).read_text()) | changes
        (self.folder / file).write_text(json.dumps({key: one for key, one in stored.items() if one is not None}))

    def preview(self, rows, *nodes):
        """The ids and labels of each example, from `tunerhub preview --json`."""
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._capsys.readouterr()
        settings = [f"--cfg={node}" for node in nodes]
        status = main(["preview", "--json", "--model", str(self.folder), "--data", "rows.jsonl", *settings])
        out, err = self._capsys.readouterr()
        if status:
            raise tunerhub.UserError(err)
        return [(one["input_ids"], one["labels"]) for one in map(json.loads, out.splitlines())]

    def preview_answer(self, key):
        """The ids of the reference's conversation with an answer added, cut into its prompt and the rest."""
        chat = self.expected[key]
        ids, _ = self.preview([{"messages": [*chat["messages"], {"role": "assistant", "content": "No"}]}])[-1]
        return ids[: len(chat["ids"])], ids[len(chat["ids"]) :]


@pytest.fixture
def miniature(request, tmp_path, monkeypatch, capsys):
    """Gives a copy of a folder in the test's own tests/data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return lambda name: Miniature(shutil.copytree(request.path.parent / "data" / name, tmp_path / name), capsys)
