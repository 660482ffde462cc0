"""The guard around one process group, and what is built on it inside a rank."""
