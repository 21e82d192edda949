"""The pure functions under the Flax layers."""
