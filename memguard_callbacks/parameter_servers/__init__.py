"""Why one parameter server holds most of a model, and which partitioner would even it out."""

from memguard_callbacks.frameworks.tensorflow import has_servers
from memguard_callbacks.parameter_servers.balance import USUAL_SHARD_BYTES
from memguard_callbacks.parameter_servers.reading import is_built, read_layout
from memguard_callbacks.parameter_servers.report import ParameterServerReport
from memguard_callbacks.run import Run

__all__ = ["ParameterServerReport", "parameter_server_report"]


def parameter_server_report(model_or_variables: object) -> ParameterServerReport:
    """Report the bytes on each parameter server, why they differ, and which partitioner to set.

    Reads shapes and devices, never values. Print the result, or use its attributes.

    Args:
        model_or_variables: A built tf-keras or Keras 3 model or layer, a `tf.Module`, a variable,
            or a list of these and of optimizers. They must have been made in the scope of a
            `ParameterServerStrategy`.
    """
    return ParameterServerReport(read_layout(model_or_variables))


def warn_of_imbalance(run: Run, model: object) -> None:
    """Record an event if a fit's parameter servers are unbalanced, once its model is built."""
    if not has_servers(model):
        return
    is_checked = False

    def check() -> None:
        nonlocal is_checked
        if not is_checked and is_built(model):
            is_checked = True
            _warn(run, model)

    # A model that was given no input shape is built by its first step.
    run.on_step.append(check)
    run.on_epoch_end.append(check)
    check()


def _warn(run: Run, model: object) -> None:
    report = parameter_server_report(model)
    if report.balanced:
        return
    message = f"{report.summary()} For more, print parameter_server_report(model)."
    run.log.record(
        "imbalance",
        message,
        quiet=run.log.has_said(message) or max(report.server_bytes) < USUAL_SHARD_BYTES,
        server_bytes=list(report.server_bytes),
        imbalance=report.imbalance,
        variables=[cause.name for cause in report.causes],
        partitioner=report.advice.code if report.advice else None,
    )
