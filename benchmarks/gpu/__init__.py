"""All that needs a GPU, in ten minutes: the generated test, benchmarks and the other GPU tests."""
