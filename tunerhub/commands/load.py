"""Opening a model in Python."""

import os
from collections.abc import Mapping
from typing import Any

from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import from_python
from tunerhub.models.quiet import quiet_libraries


@quiet_libraries()
def load_model(name: str | os.PathLike[str], cfg: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
    """The model, in eval mode, and the tokenizer of anything that `model.name` may be, read by its family.

    An adapter comes as a peft model, on its base as that was loaded in training.
    """
    saved = SavedModel(name, [from_python("cfg", cfg or {})])
    return saved.load(), saved.tokenizer
