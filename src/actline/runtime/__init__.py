"""Running models: compiled graphs, devices, model folders and the cache."""
