# SB3's algorithms and files, several times faster. What it does not cover runs on stock SB3.
name: fast
