"""The config: its schema, its layers, and how they merge."""
