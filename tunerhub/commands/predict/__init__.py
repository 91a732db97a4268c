"""A model's answer to each of many rows."""
