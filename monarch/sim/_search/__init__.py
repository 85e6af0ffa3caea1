"""The hunt for a fault plan that breaks a program, and for nondeterminism."""
