"""Compile a tape to machine code.

Rules state each operation as statements and products. Statements are fused into loops, and each
loop or product becomes one kernel. No address in a kernel depends on a tensor's values.

torch replays the rest: random draws, large products, and any operator that has no rule. Every
choice follows from shapes and none from timing, so a run repeats to the bit on one kind of CPU. The
last bits are not torch's: sums have another order, and `exp`, `log` and `tanh` are our own.
Compiling usual networks takes under a second, so nothing is cached on disk.
"""
