"""The launcher and the processes beneath it.

`agent/` is the launcher itself, and `nodes/` is its agreement with other machines. `start/` is the
keeper, which starts the ranks. `script/` and `standby/` run around the user's program. `spawn/`
offers all this as a Python function.
"""
