"""The part of `adjourn drill` inside each rank, which records the steps and makes the faults.

Start with `probe.py`, which hooks into torch. `records.py` has what the ranks and the command in
`_drill` tell each other. These words are used throughout:

- A *life* is one start of the script's training: an attempt of the launcher's, or a retry in one.
- A *digest* is a short text that is equal for equal values.
- The *facts* of an update are digests of what went into it, by which the drill compares two runs.
- A fault *strikes* when its rank reaches the planned moment, such as a backward or a save.
"""
