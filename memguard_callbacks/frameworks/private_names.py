"""The frameworks' private names that are used outside the adapters and the torch engine.

None is needed for training to go on, so they are only tested.
"""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        "probes on tensorflow": {
            "tensorflow": "__internal__.EagerTensor",
            "tensorflow.python.eager.context": "context_safe",
            "<context>": "_context_handle",
            "<graph>": "_variable_creator_stack",
            "<tf_variable>": "_distribute_strategy",
        },
        "a reason in an error on tensorflow": {"<error>": "_message"},
        "parameter servers on tensorflow": {
            "tensorflow": "__internal__.distribute.ShardedVariable",
            "<variable>": "_value",
            "<tf_variable>": "_unique_id",
            "<shard>": "_sharded_container",
            "<servers_strategy>": "_num_ps _variable_partitioner",
            "<min_size_partitioner>": "_max_shards",
            "<fixed_partitioner>": "_num_shards",
        },
        "probes on jax": {"jax._src.xla_bridge": "backends_are_initialized"},
        "probes on torch": {
            "torch._dynamo": "",
            "torch": "_C.DisableTorchFunction _C._accelerator_isAllocatorInitialized",
            "<model>": "_modules _buffers",
            "torch.distributed.tensor:DTensor": "_local_tensor",
        },
        "probes in Lightning": {"<module>": "_trainer"},
        "resuming on torch": {
            "torch": "_foreach_copy_",
            "<loader>": "_iterator",
            "<model>": "_non_persistent_buffers_set",
        },
        "resuming metrics in Lightning": {"<metric>": "_update_count _computed"},
        "probes on torch_xla": {
            "torch_xla": "_XLAC._xla_runtime_is_initialized _XLAC._xla_sync_live_tensors"
        },
        "naming a loader": {
            "keras.src.trainers.data_adapters": "",
            "keras.src.trainers.epoch_iterator": "",
        },
        "naming a loader in tf-keras": {"tf_keras.src.engine.data_adapter": ""},
    }
)
