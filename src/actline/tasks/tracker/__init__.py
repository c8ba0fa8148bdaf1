"""Detecting people and tracking them through a video."""
