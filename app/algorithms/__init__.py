"""Building, saving and loading SB3 models, and the fast version of each algorithm."""
