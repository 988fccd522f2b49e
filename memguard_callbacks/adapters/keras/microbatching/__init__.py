"""Running a Keras step in pieces, on any backend."""
