"""The private names of Lightning, and of torch's loader, that this adapter uses."""

from typing import TYPE_CHECKING

import torchmetrics

from memguard_callbacks.name_table import NameTable
from memguard_callbacks.torch_engine.private_names import check_retry

if TYPE_CHECKING:
    import pytorch_lightning as pl

# Lightning comes as two packages, so a run checks its own objects, and imports neither.
PRIVATE_NAMES = NameTable(
    {
        # Checked as a run starts.
        "retry": {
            "<trainer>": "_results _logger_connector._current_fx",
            "<strategy>": "batch_to_device optimizer_step",
            "<module>": "_current_fx_name",
            "<logged>": "_update_count",
        },
        "ModelCheckpoint": {
            "<callback>": "_save_topk_checkpoint _save_last_checkpoint _link_checkpoint"
            " _last_global_step_saved _last_checkpoint_saved"
        },
        # Only tested: these are read with a default, or used where a fault is only logged.
        "undoing logs": {
            "pytorch_lightning.trainer.connectors.logger_connector": "_LoggerConnector",
            "pytorch_lightning.trainer.connectors.logger_connector.result": "_ResultCollection"
            " _ResultMetric",
        },
        "undoing attributes": {"<module>": "_metric_attributes _hparams _hparams_initial"},
        "forecast": {"<callback>": "_every_n_train_steps"},
        "streamed saves": {"lightning_fabric.plugins.io.torch_io": "_atomic_save"},
        "sharded saves": {
            "<fsdp>": "_state_dict_type",
            "<model_parallel>": "_save_distributed_checkpoint",
        },
        "rescue": {
            "<trainer>": "_checkpoint_connector.dump_checkpoint _checkpoint_connector.resume_start"
            " _checkpoint_connector._loaded_checkpoint _logger_connector._callback_metrics"
            " fit_loop._combined_loader fit_loop._data_fetcher fit_loop.on_iteration_done"
            " fit_loop.epoch_loop._results fit_loop.epoch_loop._is_training_done"
            " fit_loop.epoch_loop._should_check_val_fx fit_loop.epoch_loop._should_accumulate"
            " fit_loop.epoch_loop.val_loop._data_source _logger_connector._first_loop_iter"
            " _logger_connector._logged_metrics _logger_connector._progress_bar_metrics"
            " _logger_connector.on_batch_end fit_loop._last_train_dl_reload_epoch",
        },
        "resuming": {
            "<logged>": "_forward_cache",
            "pytorch_lightning.utilities:CombinedLoader": "_state_dicts _load_state_dicts",
        },
        "a failed sync": {"<trainer>": "_teardown"},
        "spawned ranks": {"<trainer>": "_run_stage"},
        "folds": {"<loader>": "_iterator._shutdown_workers"},
    }
)


def check(trainer: "pl.Trainer") -> None:
    """Raise AttributeError or ImportError if a name that the retry needs has moved."""
    # Lightning keeps each logged value in a Metric.
    module, logged = trainer.lightning_module, torchmetrics.SumMetric()
    PRIVATE_NAMES.check(
        "retry", trainer=trainer, strategy=trainer.strategy, module=module, logged=logged
    )
    check_retry(module)
