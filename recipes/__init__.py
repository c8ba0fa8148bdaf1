"""Scripts that rebuild the weights that actline ships. See docs/weights.md."""
