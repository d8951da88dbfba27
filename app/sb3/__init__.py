"""SB3's algorithms on the fast engine, and all else that knows SB3's objects and files."""
