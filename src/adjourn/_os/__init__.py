"""Threads, processes, signals, sockets, files and stacks, for any of adjourn's processes.

Nothing here imports torch.
"""
