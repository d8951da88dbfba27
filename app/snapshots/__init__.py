"""Copy the user's source when a run is submitted, and import it from that copy."""
