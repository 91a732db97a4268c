"""Finding and loading models, and computing per-token log-probabilities with them."""
