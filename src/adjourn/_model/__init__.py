"""Records and decisions: pure functions, with no process, store or torch."""
