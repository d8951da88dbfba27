"""From Hydra's overrides to one checked, frozen `Config`."""
