"""The training loop, the state of a run, hooks, and the run folder."""
