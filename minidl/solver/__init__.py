"""Training: the loop, its methods, schedules and callbacks."""
