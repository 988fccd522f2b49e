"""Running a torch step in pieces."""
