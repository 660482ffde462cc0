"""In a rank: the code around the user's program."""
