"""Save what training has changed in Python objects, without pickle, and put it back."""
