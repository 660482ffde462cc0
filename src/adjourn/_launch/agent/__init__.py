"""The launcher process: it runs attempts, and reports how they ended."""
