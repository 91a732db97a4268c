"""The run that `tunerhub train` makes when nothing is named.

The messages in orders.jsonl are model-written, and their records model-labelled.
"""

from pathlib import Path

from tunerhub.config.layers import Trust, from_python

DATA = Path(__file__).with_name("orders.jsonl")
SUMMARY = "SmolLM2-135M-Instruct learns to turn a shop's order messages into JSON, from model-written rows"
PROMPT = "Could you drop off seven blue umbrellas in Porto this Thursday?"
"""Neither its item nor its city is in the data."""

LAYER = from_python(
    "the quickstart",
    {
        "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dataset.train": [str(DATA)],
        "dataset.val_size": 8,
        "train.batch_size": 4,
    },
    Trust.LITERAL,
)
ADAPTER_RATE = from_python("the quickstart", {"train.optimizer.lr": 1e-3}, Trust.LITERAL)
"""High enough for one short epoch, and too high for full tuning."""
