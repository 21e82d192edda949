"""A small 1-Lipschitz classifier, and the ways to keep it so."""
