"""Runs a traced step in less memory. It knows no trainer.

TensorFlow and JAX trace a whole step, with its backward pass and its updates, into a `program`. The
user's code has then done its part. The `planner` has the same operations run on a chunk of the rows
at a time (`batching`, `loops`), or again later in place of keeping their results (`recompute`), so
the step stays the same step. `stages` compiles and runs a plan.
"""
