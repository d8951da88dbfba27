"""The fast engine: subclasses of SB3's algorithms with the same maths and far less overhead."""
