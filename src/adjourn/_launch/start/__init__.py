"""The keeper and the fork server, which start the ranks, and the launcher's client for them."""
