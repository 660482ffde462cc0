"""Works out what happened to a job and where its time went, for `adjourn report`.

`reading.py` parses the file, `runs.py` sorts its events into runs, `timeline.py` divides each run
into phases, and `failures.py` groups the failures. `story.py` gathers all of that in a `Story`,
which `terminal.py` and `page.py` render with the phrases of `words.py`. Whatever grows with the log
is in `database.py`, and never in memory. Nothing here imports torch.
"""
