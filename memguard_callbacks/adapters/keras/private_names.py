"""The private names of Keras, its backends, tf-keras and KerasTuner that this adapter uses."""

from typing import TYPE_CHECKING

from memguard_callbacks.frameworks.keras import loaded_keras
from memguard_callbacks.name_table import NameTable

if TYPE_CHECKING:
    import keras

PRIVATE_NAMES = NameTable(
    {
        # Checked as a run starts.
        "retry": {
            "<model>": "_flatten_layers",
            "keras.src.losses.loss": "reduce_weighted_values apply_mask ops",
            "keras.src.backend": "random",
        },
        "retry on tensorflow": {
            "keras.src.backend.tensorflow.trainer": "reduce_per_replica",
        },
        "retry on jax": {
            "<model>": "_jax_state_synced",
            "keras.src.trainers.data_adapters.data_adapter_utils": "",
        },
        "retry on torch": {
            "<variable>": "_value",
            "keras.src.optimizers": "",
            "keras.src.backend.torch.optimizers": "",
            "keras.src.backend.torch.trainer:TorchEpochIterator": "_get_iterator",
        },
        "ModelCheckpoint": {"<checkpoint>": "_save_model"},
        "BackupAndRestore": {
            "<backup>": "_save_model _weights_path _training_metadata_path _prev_weights_path"
            " _prev_training_metadata_path"
        },
        "OrbaxCheckpoint": {
            "<orbax>": "_save_checkpoint _async_futures checkpointer.wait"
            " checkpointer.is_saving_in_progress"
        },
        "KerasTuner": {"<tuners_checkpoint>": "_save_model"},
        "saves in tf-keras": {
            "tf_keras.src.saving.legacy.save": "tf.__internal__.train.update_checkpoint_state"
        },
        "BackupAndRestore in tf-keras": {"<backup>": "_backup"},
        # Only tested: these are read with a default, exist only after a step, have a fallback, or
        # are used where a fault is only logged.
        "a step's state on jax": {"<model>": "_jax_state _get_metrics_result_or_logs"},
        "placing a batch on jax": {
            "keras.src.backend.jax.trainer": "_data_to_jax_arrays_on_devices|_distribute_data"
        },
        "reading graphs on tensorflow": {
            "<call_attributes>": "_read_only_resource_inputs",
            "tensorflow.python.eager.context": "context",
            "tensorflow.python.eager.execute": "execute",
        },
        "large arrays on tensorflow": {
            "keras.src.trainers.data_adapters.array_data_adapter": "ArrayDataAdapter",
            "<array_adapter>": "_inputs",
        },
        "naming the user's metrics": {"<wrapped_metric>": "_fn"},
        "retired models on tensorflow": {"<variable>": "_value"},
        "rescue": {
            "<model>": "_initial_epoch _symbolic_build _get_metrics_result_or_logs _should_eval",
            "keras.src.trainers.epoch_iterator:EpochIterator": "_enumerate_iterator _get_iterator",
        },
        "resuming": {
            "<fed>": "_current_iterator _steps_seen _num_batches",
            "<checkpoint>": "_set_monitor_op",
            "<model>": "optimizer._trainable_variables|optimizer.built",
            "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter": (
                "_finite_generator _infinite_generator _finite_enqueuer_generator"
                " _infinite_enqueuer_generator"
            ),
            "keras.src.random.seed_generator": "global_seed_generator",
            "keras.src.saving.saving_lib": "is_memory_sufficient",
            "keras.src.utils.rng_utils": "",
        },
        "resuming on tensorflow": {
            "<fed>": "_distributed_dataset data_adapter._dataset data_adapter._epoch|data_adapter",
            "<shuffled>": "_seed _seed2 _inputs _functions",
            "<mapped>": "_num_parallel_calls _map_func._func _input_dataset._batch_size"
            " _input_dataset._drop_remainder",
            "<prefetched>": "_buffer_size",
            "<distributed>": "_original_dataset",
            "<context>": "_rng",
            "<compiled>": "_list_all_concrete_functions",
        },
        "rescue in tf-keras": {"<model>": "_flatten_layers _maybe_load_initial_counters_from_ckpt"},
        "TensorBoard": {"keras.callbacks:TensorBoard": "_train_writer"},
        "errors that leave a run": {"keras.src.utils.traceback_utils": "_process_traceback_frames"},
        "folds": {"keras.src.backend.common.global_state": "GLOBAL_STATE_TRACKER"},
        "runs in tf-keras": {
            "<model>": "_cluster_coordinator",
            "<started_backup>": "_training_state",
            "tf_keras.api._v2.keras": "models saving",
            "tf_keras.src.utils.generic_utils": "default",
            "tf_keras.src.utils.traceback_utils": "_process_traceback_frames",
            "tensorflow": "__internal__.nest",
        },
        "forecast in tf-keras": {
            "<built_optimizer>": "_built",
            "<legacy_sgd>": "_create_slots _momentum",
        },
        "folds in tf-keras": {
            "<model>": "_name",
            "tf_keras.src.backend": "OBSERVED_NAMES get_default_graph_uid_map"
            " global_learning_phase_is_set deprecated_internal_set_learning_phase",
        },
    }
)


def check(model: "keras.Model", backend: str) -> None:
    """Raise AttributeError or ImportError if a name that the retry needs has moved."""
    PRIVATE_NAMES.check("retry", model=model)
    if backend != "torch":
        PRIVATE_NAMES.check(f"retry on {backend}", model=model)
        return
    from memguard_callbacks.torch_engine.private_names import check_retry

    # A name leaves the counters alone.
    PRIVATE_NAMES.check(
        "retry on torch", model=model, variable=loaded_keras().Variable(0.0, name="memguard")
    )
    check_retry(model)
