"""From settings to the data, the model and the engine of a command."""
