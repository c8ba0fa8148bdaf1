"""Finding sets and counting the repetitions in each."""
