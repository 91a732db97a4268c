"""The hook through which checks see a run. It is named by its file, so that no registry lists it."""

from collections.abc import Callable
from typing import ClassVar

from tunerhub.training.hook import Hook
from tunerhub.training.run import Run


class Watcher(Hook):
    """Call `listener` at the start and after each step."""

    listener: ClassVar[Callable[[Run], None]]

    def before_train(self, run: Run) -> None:
        type(self).listener(run)

    def after_step(self, run: Run) -> None:
        type(self).listener(run)
