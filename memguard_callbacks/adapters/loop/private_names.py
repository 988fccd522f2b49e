"""The private names of torch through which a protected model is followed."""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        "protect": {
            "<module>": "_call_impl _compiled_call_impl _modules",
            "torch._C": "_dynamo.eval_frame.get_eval_frame_callback _is_tracing",
            "torch.autograd": "_engine_run_backward",
        }
    }
)
