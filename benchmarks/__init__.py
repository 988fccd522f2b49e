"""What the guard costs, beside the alternatives. `python -m benchmarks --help` lists the cases."""
