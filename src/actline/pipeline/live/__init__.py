"""The stages of `analyze`, driven over a live stream with a bounded look-ahead."""
