"""The pretrained encoders, one file each, and the extraction and caching of their features."""
