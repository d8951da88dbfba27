"""Building SB3 models."""
