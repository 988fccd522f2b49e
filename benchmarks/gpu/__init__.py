"""All that needs a GPU, in ten minutes: the GPU tests, and each remedy beside its peers."""
