"""The runtime that both backends share. Internal: see docs/architecture.md for a tour."""
