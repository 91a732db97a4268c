"""The training loop, the executor of its updates, and the run that hooks see."""
