"""Tidying up after a model of transformers, which is not imported here."""

import traceback


def remove_output_recorders(error: BaseException) -> None:
    """Unwrap the layers that transformers 5.0 left wrapped when a call raised `error`.

    It wraps them to record hidden states. They would keep that call's graph, and every later one's.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "transformers.utils.generic":
            for layer, forward in reversed(frame.f_locals.get("monkey_patched_layers", ())):
                layer.forward = forward
