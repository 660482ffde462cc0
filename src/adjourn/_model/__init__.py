"""The records that adjourn's processes exchange, and the decisions that they make from them.

The launcher and the ranks both import this package. Nothing in it starts a process, talks to a
store or imports torch, so it can be tested without any of them.
"""
