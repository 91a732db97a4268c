"""Encoding the data as `train` would, without loading any weights."""

from dataclasses import dataclass

from tunerhub.build.builder import Builder
from tunerhub.build.implied import completed
from tunerhub.build.job import configure
from tunerhub.build.peek import peek
from tunerhub.config.layers import Layer
from tunerhub.config.schema import Settings
from tunerhub.data.sampler import Sampler
from tunerhub.models import placement
from tunerhub.models.quiet import quiet_libraries
from tunerhub.preprocessors import audit
from tunerhub.preprocessors.pipeline import Data
from tunerhub.training import memory


@dataclass(frozen=True)
class Preview:
    data: Data
    settings: Settings

    def computed_share(self) -> float:
        options = self.settings.train
        sampler = Sampler(options, len(self.data.train))
        device = placement.offered_device().type if options.device == "auto" else options.device.partition(":")[0]
        return audit.computed_share(self.data.train, sampler, memory.largest_budget(options, device))


def preview(given: list[Layer], resume: bool = False) -> Preview:
    with quiet_libraries():
        job = configure(completed(peek(given), resume), resume=resume)
        return Preview(Builder(job).training_data(), job.settings)
