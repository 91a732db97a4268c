"""What runs recorded, as a page and as a ranking."""
