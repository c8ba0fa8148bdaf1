"""Naming actions: with text labels, a linear probe, MQTSformer or MAPFormer."""
