name: auto
