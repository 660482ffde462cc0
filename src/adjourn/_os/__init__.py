"""Threads, processes, signals, sockets and files, with no torch."""
