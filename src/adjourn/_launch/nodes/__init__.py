"""The part of the launcher that decides which nodes take part in each attempt.

`assignment.py` defines the interface. `single_node.py` implements it for one machine, and
`multi_node.py` for several, with the help of the other files.
"""
