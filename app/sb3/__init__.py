"""SB3's algorithms on the fast engine, and all else that knows SB3's objects and files.

An `Engine` does one model's work, with a subclass for each algorithm. `Support` says how much of
that may be fast, and `Reach` where the user's code can see it. Where that code can reach the model,
the guards are checked before each action and update; otherwise only now and then.

The tests hold each engine to SB3: from one seed, both must agree within float tolerance on actions,
values, advantages, weights, optimiser state and logged metrics, also under random changes.
"""
