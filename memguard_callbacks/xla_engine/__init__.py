"""torch_xla, where a step only records a graph, and a graph that fails takes its tensors along."""
