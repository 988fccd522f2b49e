"""The private names of torch_xla that its engine uses. A run checks them as it starts."""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        "retry on torch_xla": {
            "torch_xla:_XLAC": (
                "_check_tensor_need_materialization _xla_get_tensor_id _xla_step_marker "
                "_xla_sync_multi"
            )
        },
    }
)
