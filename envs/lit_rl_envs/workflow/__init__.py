"""Scheduling a graph of tasks on unlike machines."""
