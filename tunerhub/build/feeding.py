"""A run's data, and the feed that serves it to the loop."""

import copy
import hashlib
import json
from functools import partial

from tunerhub import console
from tunerhub.build.builder import Builder
from tunerhub.build.trainer_choice import check_examples
from tunerhub.data.feed import Feed, StoredFeed
from tunerhub.data.sampler import streamed_steps
from tunerhub.data.store import Examples
from tunerhub.distributed import ranks
from tunerhub.preprocessors.pipeline import Data
from tunerhub.preprocessors.stream.feed import StreamFeed
from tunerhub.runs.checkpoint import Checkpoint


def open_data(builder: Builder, checkpoint: Checkpoint | None) -> tuple[Data, Feed]:
    saved = checkpoint.manifest.signature if checkpoint else None
    prepare = partial(builder.training_data, saved.contents.get("dataset.val") if saved else None, bool(saved))
    settings = builder.settings
    if not settings.dataset.streaming:
        data = prepare()
        sampler = builder.sampler_of(data)
        if sampler.packs:
            data.stats.count("shape", f"{len(sampler.packs):,} packs of up to {builder.pack_length:,} tokens", "", 0)
        return data, StoredFeed(data.train, sampler)

    expect_stream(builder)
    # Once the sample is encoded, the tokenizer and the template become those to save. Later rows must not notice.
    twin = copy.copy(builder)
    twin.tokenizer = copy.deepcopy(builder.tokenizer)
    data = prepare()
    with console.silenced():
        encoder = twin.build_encoder(data.preprocessor.base_stop_ids)
    repeats = builder.trainer.updates_per_batch
    feed = StreamFeed(settings, data, encoder, repeats, partial(_check, builder), builder.packer_of(data))
    position = checkpoint.manifest.state.stream if checkpoint else None
    if checkpoint and position and data.stream:
        accepts = settings.dataset.changed_files == "accept"
        ranks.on_main(partial(data.stream.corpus.check_unchanged, position.stamps, checkpoint.path, accepts))
        feed.catch_up(position.stats())
    return data, feed


def expect_stream(builder: Builder) -> None:
    """Refuse what can't take one, before any row is read."""
    streamed_steps(builder.settings.train)
    builder.trainer.expect_stream(builder.settings)


def fingerprint(data: Data) -> str:
    """Of the training examples. A stream's is of its sample and its sources, and its position has its files'."""
    if data.stream is None:
        return data.train.fingerprint()
    described = json.dumps([data.train.fingerprint(), data.stream.corpus.described()], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _check(builder: Builder, examples: Examples) -> None:
    check_examples(builder.settings, examples)
    builder.trainer.check_streamed(examples)
