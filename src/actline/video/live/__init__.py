"""Reading live sources: connections, stream time, and the most recent frames."""
