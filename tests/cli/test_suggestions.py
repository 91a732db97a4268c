import pytest

from tunerhub.cli import main
from tunerhub.errors import suggest


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("train --learning_rate 1e-4", None),
        ("chat run --format gguf", None),
        ("export run --to out --lr_strateg x", None),
        ("report run --handle x", None),
        ("eval run --models x", None),
        ("eval run --launc", None),
        ("eval run data", None),
        ("train --lora_rnak 8", None),
        ("train --workdir x", "--work-dir"),
        ("train --val_data x", "--val-data"),
        ("train --nproc-per-nod=2", "--nproc-per-node"),
        ("export run --to out --mrege", "--merge"),
        ("eval run --metric rouge", "--metrics"),
    ],
)
def test_a_suggested_flag_is_close_and_in_the_commands_help(capsys, line, offered):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    message, command = capsys.readouterr().err, line.split()[0]
    assert message.endswith(f"Did you mean {offered!r}?\n" if offered else f"{command} --help` lists what it takes.\n")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert not offered or offered in capsys.readouterr().out


def test_a_name_that_only_shares_some_letters_is_not_offered():
    assert suggest("max_length", ["max_epochs", "max_steps"]) == "Choose from: max_epochs, max_steps."
    assert suggest("MPL", ["mlp", "norm"]) == "Did you mean 'mlp'?"
