"""The config that a command's flags give, for the commands that open a saved model."""

from argparse import Namespace

from tunerhub.config import layers
from tunerhub.config.layers import Layer, Trust


def given_layers(arguments: Namespace, flags: dict[str, str | None]) -> list[Layer]:
    """`flags` has the value of each flag that stands for a node, under that node."""
    given = {node: value for node, value in flags.items() if value is not None}
    return [layers.from_python("a flag", given, Trust.LITERAL), layers.from_command_line(arguments.cfg or ())]
