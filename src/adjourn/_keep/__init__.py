"""`keep()`: the training state, held across a restart. Importing this imports no torch."""
