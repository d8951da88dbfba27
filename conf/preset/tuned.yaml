# The entry in conf/tuned/ for the algorithm and env, if there is one.
name: tuned
