"""The learners of one run: how they start, meet, exchange and end. No RL, and no SB3."""
