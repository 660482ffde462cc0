"""The code that surrounds the user's program in a rank, and the command line that starts it."""
