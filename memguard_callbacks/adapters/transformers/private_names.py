"""The private names of transformers that this adapter uses."""

from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        "retry": {"transformers:Trainer": "_prepare_inputs _load_optimizer_and_scheduler"},
        "checkpoints": {
            "transformers:Trainer": "_save_checkpoint _get_output_dir _push_from_checkpoint",
            "transformers:TrainerState": "best_global_step",
            "transformers.trainer": "rotate_checkpoints|Trainer._rotate_checkpoints",
        },
        "rescue": {
            "transformers:Trainer": "get_batch_samples _maybe_log_save_evaluate"
            " _save_optimizer_and_scheduler",
            "transformers.trainer": "skip_first_batches",
        },
        # Only tested: these exist once it trains, or not in every release.
        "resuming": {
            "<trainer>": "_total_loss_scalar _globalstep_last_logged _save_scaler"
            " _run_epoch|_inner_training_loop _tr_loss|_inner_training_loop"
            " _initial_global_step|_inner_training_loop",
        },
    }
)
