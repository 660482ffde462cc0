"""The launcher process, which does the job of torchrun's agent.

`main.py` runs one attempt after another, and `attempt.py` is the event loop of one. The other files
are the parts that those two use.
"""
