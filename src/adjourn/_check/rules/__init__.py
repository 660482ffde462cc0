"""One file for each group of findings."""
