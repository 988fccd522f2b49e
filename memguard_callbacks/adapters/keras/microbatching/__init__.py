"""Running a Keras step in microbatches, on any backend."""
