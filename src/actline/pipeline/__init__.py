"""The public functions, one for each command, which join the tasks."""
