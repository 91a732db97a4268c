"""Files to rows, the store of encoded examples, and their order and layout in an update."""
