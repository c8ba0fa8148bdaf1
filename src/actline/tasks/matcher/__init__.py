"""Recognising actions from a few examples with TRX."""
