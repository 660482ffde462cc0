"""What `adjourn drill` puts into each rank: it records the steps, and makes the planned faults."""
