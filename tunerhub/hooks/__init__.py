"""The built-in hooks."""
