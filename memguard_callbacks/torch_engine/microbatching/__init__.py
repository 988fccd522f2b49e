"""Running a torch step in microbatches."""
