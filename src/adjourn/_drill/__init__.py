"""`adjourn drill`: runs a job with and without faults, and compares the runs."""
