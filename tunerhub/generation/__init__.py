"""Generating answers, and the tokens that end them."""
