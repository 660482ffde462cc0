"""The launcher's side of standbys. Their own side is in `_launch/standby`."""
