"""Record a function of tensors, guard the recording, and replay it. It knows no SB3 and no RL.

A recording is valid while the Python that made it would do the same again. The user's code is first
run twice and undone (`examining`, `watching`), and what it can read becomes the guards (`reads`,
`guards`). A change means a new recording, until changes come too often (`changes`). A tape is also
recorded again now and then, and training stops if the two differ (`replay`).
"""
