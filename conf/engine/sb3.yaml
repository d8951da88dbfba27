name: sb3
