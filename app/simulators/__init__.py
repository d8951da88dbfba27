"""Adapters that give GPU simulators one interface, in which tensors stay on their device."""
