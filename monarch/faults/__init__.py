"""Faults, and their injection on either backend. Internal: `monarch.sim` has the public names."""
