"""The guard around one process group inside a rank, and the library's calls that are built on it.

Start with `guard.py`, which puts the parts together and lists the threads. These words are used
throughout:

- The *owner* is the thread that opened the group. As a rule it is the main thread.
- A *cause* is the first thing that went wrong. The *outcome* is a cause or success, and all ranks
  agree on it through the store.
- A guard is *implicit* if it stands behind an unchanged script's `init_process_group`, and not
  behind the library's `process_group()` or `attempts()`.
- A *hold* is a stretch of the program, such as an `uninterrupted()` block, for whose end a failure
  or a signal waits.
- A rank's *place* is its connection to the launcher, which one process has at a time. Behind a
  wrapper such as a shell script, a Python process asks for it when it opens the job's group.
"""
