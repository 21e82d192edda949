"""What Optax sees: blocks, optimisers, their states, and `constrain`."""
