"""In a standby, and in the rank that shows it how far to run."""
