"""The maths of a step, on batches of tall matrices. The letters are docs/maths.md's."""
