"""The processes that start other processes for the launcher, and the launcher's clients for them.

The keeper and the fork server start the ranks. A supervisor runs one shell command of the user's.
`stuck.py` ends the launcher itself, if it is blocked and cannot act on a signal.
"""
