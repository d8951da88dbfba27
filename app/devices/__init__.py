"""What the node has, which process gets what, and the proof that it did."""
