"""The static checker behind `adjourn check`. All of it runs in that command.

It reads source as text, and imports neither that source nor torch. `inputs` finds and parses the
files, `analysis` works out which ranks make which calls, `rules` finds the mistakes, and `fixes`
mends those that it safely can. `engine.py` leads them, and `output.py` formats the findings.
"""
