"""Connecting to a TPU, and saying why that fails. Importing this imports no framework."""


class TpuError(RuntimeError):
    """Raised when a TPU can't be reached or restarted. Any framework error is the `__cause__`."""
