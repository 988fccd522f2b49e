"""The private names of torch's loader and of DDP that this package uses."""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        # Checked as a run starts.
        "loader workers": {
            "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "_reset _get_data"
        },
        # Only tested: these are read with a default, or used where a fault is only logged.
        "a loader's tasks": {"<loading>": "_index_queues _rcvd_idx _shutdown"},
        "DDP's options": {"<ddp>": "_delay_all_reduce_params _use_python_reducer"},
    }
)
