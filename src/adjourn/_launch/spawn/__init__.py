"""`spawn()` and the pytest plugin, in the caller, its launcher and its ranks."""
