"""The calls into torch's private parts, and the differences between torch's versions.

`contract.py` lists every such name, also those that `_keep` and the adapters use.
"""
