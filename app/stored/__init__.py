"""What a run keeps on disk: its record, metrics, checkpoints and lock, and a sweep's journal."""
