"""Reading a corpus that is too large to be read whole."""
