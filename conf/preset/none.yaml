# SB3's defaults, on one env.
name: none
