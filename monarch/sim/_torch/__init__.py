"""torch inside the simulator. Nothing here is imported before the program itself imports torch."""
