"""Read what a model's files say about it, without running anything in them."""
