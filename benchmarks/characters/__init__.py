"""A character-level transformer, and the ways to train it."""
