"""Where a trainer's samples are drawn."""
