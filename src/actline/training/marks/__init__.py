"""Labelled time ranges, from tables, annotation tools and corrected results."""
