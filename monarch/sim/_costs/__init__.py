"""The cost model: what a GPU's ops, collectives and allocations cost. See docs/estimates.md.

Nothing here knows of a simulation, and only `ops` imports torch.
"""
