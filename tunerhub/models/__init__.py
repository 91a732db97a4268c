"""Finding and loading models, and placing them on a device."""
