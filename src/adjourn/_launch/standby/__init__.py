"""Standbys: processes that run the top of the script early, so that a restart need not.

A standby's *turn* is the restart at which it becomes a rank. `main.py` leads it up to there.
`pause_point.py` and `safe_statements.py` decide how far it may run. `audit.py`, `effects.py` and
`isolation.py` keep it from disturbing the running job, and `footprint.py` tells whether what it has
read still holds. `api.py` and `import_watcher.py` also run in ordinary ranks.
"""
