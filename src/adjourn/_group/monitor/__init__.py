"""Watching an open group for deadlocks and long waits."""
