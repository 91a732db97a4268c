"""A saved classifier or reward model, loaded to score texts."""

from collections.abc import Sequence

from torch import Tensor

from tunerhub.build.saved_model import SavedModel
from tunerhub.data import store
from tunerhub.data.examples import Example, pooled
from tunerhub.forward.readout import POOLED_LOGITS
from tunerhub.models import overflow


class LoadedClassifier:
    def __init__(self, saved: SavedModel, longest: int) -> None:
        """`longest` is the most tokens that it will be given in one sequence."""
        sample = Example.of([pooled(saved.tokenizer(overflow.SAMPLE)["input_ids"][: max(3, longest)])])
        like_the_texts = store.unkept([sample]).with_room(max(0, longest - len(sample)), None)
        self._executor = saved.build_executor(saved.engine, saved.load(), saved.trainer, [like_the_texts])

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, a row for each of its sequences."""
        return self._executor.score(examples, POOLED_LOGITS)
