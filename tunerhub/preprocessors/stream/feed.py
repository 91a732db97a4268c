"""A stream's updates: each strand's share of them, and the count of what became of the rows."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from tunerhub.config.schema import Settings
from tunerhub.data.feed import Served
from tunerhub.data.packs import Packer
from tunerhub.data.sampler import streamed_steps
from tunerhub.data.stats import DataStats
from tunerhub.data.store import Examples
from tunerhub.data.stream.corpus import ACCEPT_CHANGES
from tunerhub.data.stream.position import Position, StrandPosition
from tunerhub.distributed import ranks
from tunerhub.errors import UserError
from tunerhub.preprocessors import audit, unshown
from tunerhub.preprocessors.encoding import DataEncoder
from tunerhub.preprocessors.pipeline import Data
from tunerhub.preprocessors.row_stream import Sourced
from tunerhub.preprocessors.stream import portions, surprises
from tunerhub.preprocessors.stream.packs import PackedStrand
from tunerhub.preprocessors.stream.strand import Strand


class StreamFeed:
    """A `Feed`."""

    def __init__(
        self,
        settings: Settings,
        data: Data,
        encoder: DataEncoder,
        repeats: int,
        check: Callable[[Examples], None],
        packer: Packer | None,
    ) -> None:
        """Each batch makes `repeats` updates in a row. `check` refuses examples that the trainer can't take.

        The encoder is not the one that made `data`, which has been told that all rows are done and may have changed.
        """
        assert data.stream is not None
        self._settings, self._data, self._stream = settings, data, data.stream
        self._encoder, self._repeats, self._check = encoder, repeats, check
        self.total_steps, self.steps_per_epoch = streamed_steps(settings.train)
        corpus = data.stream.corpus
        self._take = self._take_packs if packer else self._take_examples
        strand = partial(PackedStrand, packer) if packer else Strand
        self._strands = [
            strand(settings, corpus, sources, share, encoder, self._encode) for sources, share in corpus.mixture()
        ]
        self._shares = np.array([strand.share for strand in self._strands])
        self._start = Position((StrandPosition(),) * len(self._strands), ranks.on_main(lambda: corpus.stamps))
        self._said = {(finding.level, finding.message) for finding in data.stats.findings}
        self._latest: tuple[Position, Served] | None = None

    def update(self, step: int, position: Position | None) -> Served:
        position = position or self._start
        if self._latest is None or self._latest[0] is not position:
            try:
                with ranks.timed(False):  # A read may be tried again for minutes.
                    self._latest = position, self._batch_at(position)
            except UserError as error:
                if step > 1 and ACCEPT_CHANGES not in str(error):
                    error.args = (f"{error} If you mend a file, {ACCEPT_CHANGES}.",)
                raise
        served = self._latest[1]
        return served._replace(position=position) if step % self._repeats else served

    def to_come(self, steps: range) -> Examples:
        return self._data.train.select(np.arange(0))

    def catch_up(self, stats: DataStats) -> None:
        """Say what is new in the audit. The saved template gets what any row so far has needed."""
        new = [finding for finding in stats.findings if (finding.level, finding.message) not in self._said]
        if not new:
            return
        self._said.update((finding.level, finding.message) for finding in new)
        audit.announce(new)
        so_far = DataStats()
        so_far.add(self._data.stats)
        so_far.add(stats)
        self._data.preprocessor.finish(so_far)

    def _batch_at(self, position: Position) -> Served:
        stats = position.stats()
        edited = self._stream.corpus.differing(position.stamps, self._start.stamps)
        reached = [strand.after_edits(at, edited) for strand, at in zip(self._strands, position.strands, strict=True)]
        parts = self._take(reached, stats)
        self._check_losses(stats)
        self.catch_up(stats)
        after_all = Position(tuple(reached), self._start.stamps, stats.rows, stats.lost, tuple(stats.findings))
        return Served(reduce(operator.add, parts), after_all)

    def _take_examples(self, positions: list[StrandPosition], stats: DataStats) -> list[Examples]:
        """Those of an update. The positions are moved on."""
        given = np.array([at.examples for at in positions])
        for _ in range(self._settings.train.batch_size):
            given[self._furthest_behind(given)] += 1
        parts: list[Examples] = []
        for number, (strand, at) in enumerate(zip(self._strands, positions, strict=True)):
            taken, positions[number] = strand.take(at, int(given[number]) - at.examples, stats)
            parts += taken
        return parts

    def _take_packs(self, positions: list[StrandPosition], stats: DataStats) -> list[Examples]:
        """Each pack is of one strand."""
        parts: list[Examples] = []
        for _ in range(self._settings.train.batch_size):
            number = self._furthest_behind(np.array([at.examples for at in positions]))
            strand = self._strands[number]
            assert isinstance(strand, PackedStrand)
            taken, positions[number] = strand.take_pack(positions[number], stats)
            parts += taken
        return parts

    def _furthest_behind(self, given: NDArray[np.int64]) -> int:
        """The strand whose turn it is, once each has given so many examples."""
        return int(np.argmin((given + 0.5) / self._shares))

    def _encode(self, rows: list[Sourced]) -> tuple[Examples, DataStats]:
        examples, stats = portions.encode_together(self._encoder, rows, self._stream.held_out)
        if len(examples):
            with _on_all_ranks():
                self._check(examples)
                surprises.refuse(self._data, examples, stats)
            surprises.count(self._data, stats)
        return examples, stats

    def _check_losses(self, stats: DataStats) -> None:
        """A share of a few rows says little, so it is of at least as many as the sample had."""
        among = DataStats(max(stats.rows, self._stream.sampled_rows), stats.findings, lost=stats.lost)
        most = self._settings.dataset.max_dropped
        with _on_all_ranks():
            among.check_dropped("train", most)
            unshown.check(among, self._data.train.has_images, most)


@contextmanager
def _on_all_ranks() -> Iterator[None]:
    """Around checks of what every rank has."""
    try:
        yield
    except UserError as error:
        raise ranks.on_all(error) from None
