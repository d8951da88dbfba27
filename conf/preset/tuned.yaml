# Selects tuned/<algo>/<env>.yaml, if there is one.
name: tuned
