"""Works out what happened to a job and where its time went, for `adjourn report`.

`reading.py` parses the file, `runs.py` sorts its events into runs, and `timeline.py` divides each
run into phases. `story.py` gathers all of that in a `Story`, which `terminal.py` and `page.py`
render with the phrases of `words.py`. Nothing here imports torch.
"""
