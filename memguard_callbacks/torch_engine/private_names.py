"""The private names of torch and torchmetrics that the engine uses."""

import torch

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.name_table import NameTable

PRIVATE_NAMES = NameTable(
    {
        # Checked as a run starts.
        "retry": {
            "<tensor>": "_version _backward_hooks _use_count",
            "<storage>": "_cdata",
            "<module>": "_buffers _call_impl",
            "torch._C": (
                "DispatchKey _AutoDispatchBelowADInplaceOrView _DisableAutocast"
                " _DisableTorchDispatch _ForceDispatchKeyGuard _InferenceMode"
                " _RestorePythonTLSSnapshot _SetExcludeDispatchKeyGuard _current_autograd_node"
                " _current_graph_task_id _dynamo.eval_frame.get_eval_frame_callback"
                " _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key"
                " _dispatch_key_for_device _dispatch_tls_local_exclude_set"
                " _dispatch_tls_local_include_set _get_dispatch_mode _get_dispatch_stack_at"
                " _TorchDispatchModeKey.FAKE"
                " _len_torch_dispatch_stack _only_lift_cpu_tensors _pop_torch_dispatch_stack"
                " _push_on_torch_dispatch_stack _set_only_lift_cpu_tensors"
                " _set_throw_on_mutable_data_ptr _storage_Use_Count"
            ),
            "torch.autograd": (
                "_engine_run_backward graph._engine_run_backward function._SingleLevelFunction"
            ),
            "torch._dynamo.eval_frame": "set_code_exec_strategy",
            "torch._dynamo.types": "FrameAction FrameExecStrategy",
            "torch._ops": "OpOverload",
            "torch.library:Library": "_destroy",
            "torch.nn.parallel._functions": "",
            "torch.utils.checkpoint": "_CheckpointFrame",
            "torch.nn.modules.batchnorm": "_BatchNorm",
            "torch.utils._python_dispatch": "TorchDispatchMode _get_current_dispatch_mode_stack",
            "torch:ops.aten": "_reshape_alias rand.default._schema rand.default._op_dk",
        },
        "retry with torchmetrics": {"<metric>": "_defaults _forward_cache _to_sync"},
        "retry under DDP": {"<ddp>": "_pre_forward _post_forward _check_reducer_finalized"},
        # Only tested: these are read with a default, matched by name, or met only in a retry.
        "collectives": {
            "torch:ops": "_c10d_functional.all_reduce _c10d_functional_autograd.all_to_all_single",
        },
        "a graph's nodes": {"<node>": "_raw_saved_self.register_hooks"},
        "restoring a storage": {"<storage>": "_swap_data_ptr_|resize_"},
        "inductor's code": {
            "torch._inductor.output_code": "CompiledFxGraph",
            "torch._inductor.runtime.compile_tasks": "",
        },
        "operators by name": {
            "torch:ops.aten": (
                "_amp_foreach_non_finite_check_and_unscale_ _cdist_forward _euclidean_dist"
                " _foreach_add _fused_adagrad _fused_adam _fused_sgd _trilinear _unsafe_view"
                " _native_batch_norm_legit_functional _scaled_dot_product_cudnn_attention"
                " _scaled_dot_product_flash_attention _weight_norm_interface"
            )
        },
        "native code on torch_xla": {"torch_xla": "_XLAC"},
        "fixed randomness": {"torch:ops.aten": "_cudnn_init_dropout_state"},
    }
)


def check_retry(module: torch.nn.Module) -> None:
    """Raise AttributeError or ImportError if a name that every retry needs has moved."""
    with torch.inference_mode(False):
        tensor = torch.empty(0, device="cpu")
        PRIVATE_NAMES.check("retry", tensor=tensor, storage=tensor.untyped_storage(), module=module)
    if torchmetrics := loaded("torchmetrics"):
        PRIVATE_NAMES.check("retry with torchmetrics", metric=torchmetrics.SumMetric())
