"""One file for each command: the only place where the stages meet."""
