"""`adjourn.spawn()` and the pytest plugin that is built on it.

`api.py` and `pytest_plugin.py` run in the caller, `launcher.py` is the launcher process that serves
the caller, and `worker.py` is the program of its ranks.
"""
