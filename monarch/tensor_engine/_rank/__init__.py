"""The side of the engine that runs on each proc."""
