"""Writing a trained model, merging its adapter, and checking the files."""
