"""The local web page on which timelines are corrected, and its server."""
