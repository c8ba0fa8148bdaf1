"""Finding shots, events and scenes with Temporal Perceiver."""
