"""`Algorithm`, its arguments, its schedules and its metrics."""
