"""The rules of `adjourn check`, with one file for each group of findings.

`partners.py` and `early_exits.py` are no rules themselves, but help with ADJ002 and ADJ005.
"""
