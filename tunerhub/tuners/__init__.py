"""Which weights train, and how they are saved."""
