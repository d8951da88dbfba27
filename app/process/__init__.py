"""Start child processes with their own environment variables, and handle signals."""
