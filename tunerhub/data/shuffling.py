"""Orders that a seed decides, and that a resume under another release of NumPy finds again."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def permutation(size: int, seed: int | Sequence[int]) -> NDArray[np.int64]:
    """NumPy promises that RandomState, unlike Generator, gives the same numbers in every release."""
    return np.random.RandomState(seed).permutation(size)
