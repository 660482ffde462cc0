"""Telling people and their tools what happens to a job, as it happens."""
