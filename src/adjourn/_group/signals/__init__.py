"""Signal handlers, raising in the main thread, and pre-emption."""
