"""Why one parameter server holds most of a model, and which partitioner would even it out."""

from memguard_callbacks.parameter_servers.reading import read_layout
from memguard_callbacks.parameter_servers.report import ParameterServerReport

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
