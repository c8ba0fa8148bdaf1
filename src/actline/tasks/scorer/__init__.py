"""Grading attempts with SALDL."""
