"""The maths of a step, on batches of tall matrices, in the letters of docs/maths.md."""
