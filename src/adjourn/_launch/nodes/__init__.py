"""In the launcher process: which nodes take part in an attempt."""
