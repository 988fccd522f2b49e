"""The one error of this package's TPU functions."""


class TpuError(RuntimeError):
    """A TPU can't be reached or restarted. The framework's own error is the `__cause__`."""
