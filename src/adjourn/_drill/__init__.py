"""`adjourn drill`: runs a job with and without faults, and compares the runs.

This package runs in the command's own process, and `adjourn._probe` is its part inside the ranks.
`rehearsal.py` leads the drill. `runs.py` runs the job, with `scratch.py` and `fence.py` protecting
the user's files. `history.py` sorts what the ranks have recorded, `plan.py` chooses the faults, and
`compare.py` and `verdict.py` judge each recovery. `remarks.py` and `screen.py` word the result.
"""
