"""From pytrees to batches of tall matrices, and back."""
