"""DPO's losses and weights beside TRL's, after a few steps of plain SGD on a tiny model. See docs/benchmarks.md."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peers import python_of
from safetensors.torch import load_file

ANSWERS = {
    "one and two?": ("three", "the lazy dog"),
    "Hello there": ("Hello, how are you?", "no"),
    "42?": ("yes", "yet"),
}
# With nothing after an answer's end token, both train on the same tokens.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
ROWS = [
    {"prompt": [{"role": "user", "content": prompt}]}
    | {side: [{"role": "assistant", "content": text}] for side, text in zip(("chosen", "rejected"), both, strict=True)}
    for prompt, both in ANSWERS.items()
]
LOSSES, STEPS, RATE, BETA = ("sigmoid", "hinge", "ipo"), 3, 0.02, 0.5


def theirs(folder: str) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "learning_rate": RATE, "bf16": False}
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": len(ROWS), "use_cpu": True, "report_to": "none"}
    for loss in LOSSES:
        options = DPOConfig(f"{folder}/trl-{loss}", loss_type=[loss], beta=BETA, **plain, **sizes)
        trainer = DPOTrainer(f"{folder}/base", args=options, train_dataset=Dataset.from_list(ROWS))
        trainer.train()
        trainer.save_model()


def main() -> None:
    import tunerhub
    from tunerhub.testing import tiny_model, tiny_tokenizer

    with tempfile.TemporaryDirectory() as folder:
        base = tiny_model(Path(folder, "base"), tokenizer=tiny_tokenizer(chat_template=TEMPLATE))
        subprocess.run([python_of("trl"), __file__, folder], check=True, stdout=sys.stderr)
        plain = {"optimizer": {"type": "sgd", "lr": RATE}, "lr_scheduler": "constant", "max_grad_norm": None}
        for loss in LOSSES:
            trainer = {"type": "dpo", "loss": loss, "beta": BETA, "per_token": loss == "ipo"}
            cfg = {"tuner": "full", "trainer": trainer, "train": plain | {"max_steps": STEPS, "warmup_steps": 0}}
            own = tunerhub.train(model=base, data=ROWS, work_dir=Path(folder, loss), cfg=cfg).model_dir
            start, ours, trl = (
                torch.cat([one.flatten() for _, one in sorted(load_file(path / "model.safetensors").items())])
                for path in (base, own, Path(folder, f"trl-{loss}"))
            )
            moved, gap = (trl - start).abs().max(), (trl - ours).abs().max()
            print(f"{loss}: TRL moved a weight by up to {moved:.2g}, and ours differ from its by up to {gap:.2g}")


if __name__ == "__main__":
    theirs(sys.argv[1]) if sys.argv[1:] else main()
