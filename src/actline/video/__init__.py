"""Reading and writing video and stills."""
