"""The four kinds of model, each with its configuration, prediction, network and training."""
