"""The models that are served, by name."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunerhub import console
from tunerhub.build.saved_model import inherited_preprocessor
from tunerhub.build.sharing import SharingModel
from tunerhub.commands import provenance
from tunerhub.config.layers import Layer
from tunerhub.errors import UserError, brief
from tunerhub.generation import asking
from tunerhub.generation.sampler import Sampler
from tunerhub.preprocessors.base import Preprocessor
from tunerhub.serving.failures import ApiError

# For a model whose config states none.
_CONTEXT = 32768


@dataclass(eq=False)
class Served:
    name: str
    typed: str
    """As on the command line, which clients may send too."""
    preprocessor: Preprocessor
    sampler: Sampler
    defaults: Mapping[str, float] = field(default_factory=dict)
    """Values for the parameters that a request leaves out."""

    @property
    def context(self) -> int:
        return self.sampler.length_limit or _CONTEXT


def open_models(typed: Sequence[str], given: Sequence[Layer], names: Sequence[str] | None = None) -> list[Served]:
    """What can be refused of any of them is refused before the first one's weights load."""
    names = names or names_of(typed)
    if not len(typed) == len(names) == len(set(names)):
        raise UserError(f"--names must give each of the {len(typed)} models a name of its own.")
    group: list[SharingModel] = []
    for model in typed:
        SharingModel(model, [*inherited_preprocessor(model, given, whole=False), *given], group).require_generation(
            "serve"
        )
    preprocessors = [saved.prompter() for saved in group]
    for name, saved, preprocessor in zip(names, group, preprocessors, strict=True):
        asking.warn_of_unread_calls(preprocessor, name)
        form = provenance.prompt_format(saved)
        if form:
            console.note(f"{name} was trained on prompts of the form {form!r}. Clients must write theirs so too.")
    loaded = [saved.load() for saved in group]
    for saved in group:
        saved.stop_sharing()
    # Samplers divide the memory that is free, so they come after all the weights.
    samplers = [saved.sampler(model, models=len(group)) for saved, model in zip(group, loaded, strict=True)]
    return list(map(Served, names, typed, preprocessors, samplers))


def names_of(typed: Sequence[str]) -> list[str]:
    """Each folder's name, behind as many of its parents as tell it from the others."""
    paths = [_parts(model) for model in typed]
    for model, path in zip(typed, paths, strict=True):
        if paths.count(path) > 1:
            raise UserError(f"{model} is named twice.")
    depths = [1] * len(paths)
    while True:
        names = ["/".join(path[-depth:]) for path, depth in zip(paths, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        depths = [depth + 1 if counts[name] > 1 else depth for name, depth in zip(names, depths, strict=True)]


def _parts(model: str) -> tuple[str, ...]:
    folder = os.path.abspath(Path(model).expanduser())  # noqa: PTH100 (a link keeps the name that the user gave it)
    return Path(folder).parts if os.path.isdir(folder) else tuple(model.split("/"))  # noqa: PTH112


def find(models: Sequence[Served], name: str) -> Served:
    matching = [model for model in models if model.name == name] or [model for model in models if model.typed == name]
    if not matching:
        listed = ", ".join(model.name for model in models)
        raise ApiError(
            f"the model {brief(name)} is not served. Choose from: {listed}.", "model", 404, "model_not_found"
        )
    return matching[0]
