"""Rewards: what a sample is worth."""
