"""Child processes that are born with their environment, and signals."""
