"""Jaxprs as programs: reading them, their batching rules, and compiling stages."""
