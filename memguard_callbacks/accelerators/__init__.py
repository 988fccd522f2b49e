"""The frameworks' own view of their devices. Nothing here imports a framework."""
