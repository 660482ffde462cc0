"""`adjourn report`: what happened to a job, and where its time went. Imports no torch."""
