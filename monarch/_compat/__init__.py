"""What exists only because programs for Meta's Monarch import it. `_aliases.py` gives the paths."""
