"""Compare runs: read them, rank them, and write tables and an HTML page."""
