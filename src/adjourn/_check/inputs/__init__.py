"""Finding, reading and parsing the files to check."""
