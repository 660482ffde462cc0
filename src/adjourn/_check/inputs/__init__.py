"""Finds, reads and parses the files for `adjourn check`, and reads its settings."""
