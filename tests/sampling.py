"""What the sampler's tests share: models whose answers depend on all of their prompt, and stock `generate`."""

import random
from dataclasses import replace

import torch

from tunerhub.build.saved_model import SavedModel
from tunerhub.config.layers import from_python
from tunerhub.generation.sampler import Sampler
from tunerhub.generation.samples import Decoding, Prompt, Sample

# With the usual small weights, a random model repeats its last token whatever came before.
LIVELY = {"initializer_range": 0.3}


def open_sampler(folder, cfg=None, **limits):
    saved = SavedModel(folder, [from_python("cfg", cfg or {})])
    own = saved.sampler(saved.load())
    return Sampler(own.model, saved.tokenizer, own.path, replace(own.limits, **limits), saved.engine.call)


def branching_prompts(count, seed=0, longest=40):
    """Most begin as an earlier one does. Some equal it, and some are a part of it."""
    rng, prompts = random.Random(seed), []
    for _ in range(count):
        start = rng.choice(prompts)[: rng.randint(0, longest)] if prompts else []
        rest = [rng.randrange(5, 300) for _ in range(rng.choice((0, 1, 7, longest)))]
        prompts.append((start + rest)[:longest] or [rng.randrange(5, 300)])
    return prompts


def greedy(prompt, tokens):
    return Sample(Prompt(prompt), Decoding(tokens))


def answered(sampler, samples):
    assert len(list(sampler.as_completed(samples))) == len(samples)
    return [sample.ids for sample in samples]


def stock_ids(model, sample):
    """Of one unpadded prompt."""
    ids = torch.tensor([sample.prompt.ids], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if sample.prompt.decoder:
        inputs["decoder_input_ids"] = ids.new_tensor([sample.prompt.decoder])
    output = model.generate(**inputs, max_new_tokens=sample.decoding.max_new_tokens, do_sample=False)
    return output[0, len(sample.prompt.continued) :].tolist()


def passes_of(model):
    """A list that gains the shape of the model's input at each pass."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    return shapes
