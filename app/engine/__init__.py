"""The fast engine: guards, flat optimisers, and the back ends that run an update."""
