"""The launcher and the processes beneath it."""
