"""PyTorch's FSDP2. `options.py` imports none of it, so that a config can be read and planned without it."""
