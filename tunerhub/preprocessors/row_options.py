"""The options that say how a row's columns and messages are read, whichever preprocessor reads them."""

from typing import Annotated, Literal

from tunerhub.component import BaseOptions, Mark
from tunerhub.config.schema import PreprocessorOptions


class SystemOptions(BaseOptions):
    """What both the reader of a row and a chat template's encoder must know."""

    empty_system: Annotated[Literal["keep", "omit"], Mark.IN_BUNDLE] = "keep"
    """With omit, an empty system message or column means no system prompt, not even the template's default."""


class RowOptions(SystemOptions, PreprocessorOptions):
    input_separator: Annotated[str, Mark.VERBATIM, Mark.IN_BUNDLE] = "\n\n"
    """What stands between a prompt's column and its `input` or `context`."""
    repeated_roles: Annotated[Literal["keep", "join"], Mark.IN_BUNDLE] = "keep"
    """join makes one turn of the user's or the assistant's messages in a row, with nothing between their texts."""
