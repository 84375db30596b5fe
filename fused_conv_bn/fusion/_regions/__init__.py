"""Runs consecutive fused operations as few programs.

A region is a run of members that follow each other in a trace: chains, pools, excitations,
concatenations, slices, shuffles and upsamplings. For each signature of a call, its members are
described as nodes, and cut into segments. A segment is one program and one autograd node. A member
that the kernels cannot serve runs alone, as the generated code has it.
"""
