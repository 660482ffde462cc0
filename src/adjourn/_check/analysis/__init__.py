"""What the names in a file refer to, and which ranks make which calls."""
