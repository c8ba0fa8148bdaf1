"""The loopback server of the `review` and `watch --show` pages."""
