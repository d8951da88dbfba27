"""Making and stepping envs, in this process or in workers, without torch."""
