"""The base class of tuners."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from tunerhub.component import Component
from tunerhub.models import parts
from tunerhub.models.family import ModelFamily
from tunerhub.models.layout import Layout
from tunerhub.models.placement import Placement
from tunerhub.models.source import ModelSource


class VisionOptions(Component.Options):
    vision: Literal["frozen", "projector", "all"] = "frozen"
    """What trains of an image-text model besides its language model: nothing, the projector, or the tower too."""

    def vision_modules(self, model: PreTrainedModel) -> set[nn.Module]:
        if self.vision == "frozen":
            return set()
        return parts.projector(model) if self.vision == "projector" else parts.vision_modules(model)


class Tuner(Component):
    """Decides which weights train. By default the result is saved as a whole transformers model."""

    kind = "tuners"
    learning_rate: ClassVar[float] = 2e-5
    """What `lr: auto` comes to, unless the trainer says otherwise."""
    continues_adapters: ClassVar[bool] = False
    layout = Layout()
    """For `apply`: the publisher's names for the model's layers."""

    def place(self, placement: Placement) -> Placement:
        """Change how the base model is loaded."""
        return placement

    def tune(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource, family: ModelFamily) -> Any:
        """`apply`, with the family's say before and after."""
        self.layout = family.layout(model.config)
        tuned = self.apply(model, token_ids, source)
        family.after_tuner(tuned)
        return tuned

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int], source: ModelSource) -> nn.Module:
        """Return the model with `requires_grad` on just what trains, which includes the rows of `token_ids`.

        A classifier's head must train too.
        """
        raise NotImplementedError

    def rate_multiple(self, name: str) -> float:
        """How many times the optimizer's rate the parameter of this name trains at."""
        return 1.0

    def state(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors that a checkpoint holds."""
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def saved(self, model: nn.Module) -> dict[str, Tensor]:
        """The tensors that `save` reads. ZeRO-3 makes just these whole for it."""
        return self.state(model) if self.continues_adapters else dict(model.named_parameters())

    def describe(self, model: Any, folder: Path) -> None:
        """Write the files that say what the weights are, which let a checkpoint be opened as a model."""
        model.config.save_pretrained(folder)

    def save(self, model: Any, folder: Path) -> None:
        """Write the finished model in a standard format."""
        with blank_generation_config(model):
            model.save_pretrained(folder)


@contextmanager
def blank_generation_config(model: Any) -> Iterator[None]:
    """transformers refuses to save some generation configs that it loads. Ours is written separately."""
    own = getattr(model, "generation_config", None)
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
