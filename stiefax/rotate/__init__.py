"""The command `python -m stiefax.rotate`. Nothing in this package is for importing."""

__all__: list[str] = []
