"""Bounds the Lipschitz constant of a traced function. Start at `interpreter.py`."""
