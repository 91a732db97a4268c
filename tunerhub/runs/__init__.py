"""A run on the disk: its folder, checkpoints, summary and report."""
