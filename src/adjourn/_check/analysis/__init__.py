"""Works out for `adjourn check` what the names in a file mean, and which ranks make which calls.

`scopes.py` and `flow.py` describe single functions. `project.py`, `names.py`, `variables.py` and
`objects.py` follow names across them. `ranks.py` evaluates conditions for each rank, and
`effects.py` combines all of that for the rules. The known calls are in `torch_api.py` and
`libraries.py`. Code is *in sight* if it is among the files that are being checked.
"""
