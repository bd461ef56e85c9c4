"""What the fence costs, against plain Dramatiq and the usual recipe."""
