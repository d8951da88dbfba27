"""Make and step envs, in this process or in workers. Only vecenv.py loads torch."""
