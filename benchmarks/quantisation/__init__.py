"""Scores checkpoints with the code of those who deploy them, and none of ours."""
