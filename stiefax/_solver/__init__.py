"""Solves deterministic problems, by L-BFGS along the Cayley curve."""
