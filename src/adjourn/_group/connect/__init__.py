"""Finding the other ranks and the store."""
