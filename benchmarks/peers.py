"""The other trainers, each in an environment of its own with the same build of torch."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CONSTRAINTS = ["--constraint", str(HERE.parent / "constraints.txt")]
# TRL takes all our versions. ms-swift has upper bounds of its own.
INSTALLS = {"trl": [*CONSTRAINTS, "trl==1.20.0", "peft"], "swift": ["torch==2.13.0", "ms-swift==4.6.*"]}


def python_of(peer: str) -> Path:
    environment = HERE / ".envs" / peer
    python, ready = environment / "bin" / "python", environment / ".installed"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        for packages in ([*CONSTRAINTS, "torch"], INSTALLS[peer]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python


def mark_assistant_turns(template: str) -> str:
    """TRL finds the assistant's tokens by markers, which SmolLM2's template lacks."""
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    marked = (
        "{% if message['role'] == 'assistant' %}{{'<|im_start|>assistant\n'}}{% generation %}"
        "{{message['content'] + '<|im_end|>'}}{% endgeneration %}{{'\n'}}{% else %}" + turn + "{% endif %}"
    )
    return template.replace(turn, marked)
