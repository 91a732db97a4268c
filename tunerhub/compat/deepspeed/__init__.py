"""A DeepSpeed JSON file. Reading it needs no DeepSpeed."""
