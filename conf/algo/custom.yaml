# An algorithm of your own. Name its class in algo.class, and give its arguments in algo.kwargs.
name: custom
