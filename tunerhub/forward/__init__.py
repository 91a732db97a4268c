"""A model's forward pass over a micro-batch: packed attention, the chunked head, and the probe that checks both."""
