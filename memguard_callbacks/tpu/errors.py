"""The one error of this package's TPU functions."""


class TpuError(RuntimeError):
    """Raised when a TPU can't be reached or restarted. Any framework error is the `__cause__`."""
