"""Checks, paths and small linear algebra. It imports nothing from above."""
