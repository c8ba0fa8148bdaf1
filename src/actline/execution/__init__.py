"""Running a job over many inputs: in this process, in a supervised one, or on Ray."""
