"""Compile a tape to machine code.

Rules state each operation as statements and products. Statements are fused into loops, and each
loop or product becomes one kernel. No address in a kernel depends on a tensor's values.
"""
