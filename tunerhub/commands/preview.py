"""Encoding the data as `train` would, without loading any weights."""

from dataclasses import dataclass

from tunerhub.build.builder import Builder
from tunerhub.build.implied import completed
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.config.layers import Layer
from tunerhub.models import placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training import memory


@dataclass(frozen=True)
class Preview:
    data: Data
    builder: Builder

    def computed_share(self) -> float:
        options = self.builder.settings.train
        sampler = self.builder.sampler_of(self.data)
        device = placement.offered_device().type if options.device == "auto" else options.device.partition(":")[0]
        return audit.computed_share(self.data.train, sampler, memory.largest_budget(options, device))


def preview(given: list[Layer], resume: bool = False) -> Preview:
    with quiet_libraries():
        job = configure(completed(peek(given), resume), resume=resume)
        builder = Builder(job)
        return Preview(builder.training_data(), builder)
