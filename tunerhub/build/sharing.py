"""Several models in one process, with each base's weights in memory once.

Each model gets modules and configs of its own around the base's tensors, and is then tuned as it would be alone. So
nothing is switched between passes, and what a run replaces, such as embeddings that grew, changes no other model.
"""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from tunerhub import console
from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import Layer
from tunerhub.engines.base import Engine
from tunerhub.models.family import ModelFamily
from tunerhub.models.placement import Placement
from tunerhub.models.source import ADAPTER_CONFIG
from tunerhub.textfile import read_json_object
from tunerhub.tuners.lora import Lora
from tunerhub.tuners.qlora import QLora


class SharingModel(SavedModel):
    def __init__(self, name: str, layers: Sequence[Layer], group: list["SharingModel"]) -> None:
        """It joins the `group`, all of which is made before any of it loads."""
        super().__init__(name, layers)
        self._group = group
        self._untuned: Any = None
        self._loaded_as: dict[str, Any] = {}
        group.append(self)

    def stop_sharing(self) -> None:
        """Once all have loaded. It frees what each of them has replaced."""
        self._untuned = None

    def _base_model(self, engine: Engine, place: Callable[[Placement], Placement]) -> Any:
        self._untuned = None  # After an overflow in fp16, it loads again.
        folder = self.source.base.folder.resolve()
        others = [other for other in self._group if other is not self and other.source.base.folder.resolve() == folder]
        obstacle = self._obstacle()
        if others and obstacle:
            console.note(f"{self.name} gets a base of its own, since {obstacle}.")
        if obstacle or not others:
            return super()._base_model(engine, place)
        self._loaded_as = self._way_of_loading(place(Placement(engine.device, engine.dtype)))
        loaded = [other for other in others if other._untuned is not None]
        for other in loaded:
            if other._loaded_as == self._loaded_as:
                console.say(f"{self.name} shares its base with {other.name}")
                return _on_same_weights(other._untuned)
        if loaded:
            what = next(key for key, value in self._loaded_as.items() if value != loaded[0]._loaded_as[key])
            console.note(f"{self.name} gets a base of its own, since its {what} is not that of {loaded[0].name}.")
        self._untuned = super()._base_model(engine, place)
        return _on_same_weights(self._untuned)

    def _way_of_loading(self, placement: Placement) -> dict[str, Any]:
        options = self.settings.model
        return {
            "precision": placement.dtype,
            "quantisation": placement.quantization and placement.quantization.to_dict(),
            "config": json.loads(self.model_config.to_json_string()),
            "choice of kernels": (options.attn_implementation, options.use_kernels),
        }

    def _obstacle(self) -> str | None:
        """Code that we don't know may write into a weight, or hold on to the modules that it was given."""
        if type(self.family) is not ModelFamily or self.settings.model.trust_remote_code:
            return "a plugin or the model's own code loads it"
        if self.has_adapter and type(self.tuner) not in (Lora, QLora):
            return "a plugin's tuner might change the base"
        adapter = self.source.adapter
        start = read_json_object(adapter.folder / ADAPTER_CONFIG).get("init_lora_weights") if adapter else None
        if isinstance(start, str) and start != "gaussian":
            return f"peft may change the base as it opens an adapter that was begun with {start!r}"
        if self.settings.model.device_map:
            return "it has a model.device_map"
        if getattr(self.model_config, "quantization_config", None):
            return "the base is stored quantised"
        return None


def _on_same_weights(model: nn.Module) -> Any:
    """A copy whose matrices are views of the model's. Vectors are copied: an adapter may bring biases of its own."""
    views = {}
    for weight in model.parameters():
        if weight.dim() > 1:
            view = weight.data.as_subclass(type(weight)).requires_grad_(weight.requires_grad)
            vars(view).update(vars(weight))  # bitsandbytes keeps the scales there.
            views[id(weight)] = view
    return copy.deepcopy(model, views)
