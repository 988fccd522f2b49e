"""The private names of TensorFlow that this engine uses, all where a fault is only logged."""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        "scheduling on tensorflow": {
            "<graph>": "_get_function",
            "<call_attributes>": "_XlaMustCompile",
            "<colocated_attributes>": "_class _output_shapes",
            "tensorflow.python.eager.cancellation": "CancellationManager",
            "tensorflow.python.framework.tensor_util": "try_evaluate_constant",
        },
    }
)
