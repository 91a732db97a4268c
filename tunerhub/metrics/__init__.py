"""Numbers that describe a model on validation data."""
