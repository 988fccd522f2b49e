"""Connecting to a TPU, and saying why that fails. Importing this imports no framework."""
