"""`connect_tpu`: a TPU, or the reason why not."""

import importlib.util
import numbers
import os
import threading

from memguard_callbacks.diagnosis.rules import TPU_START_FAULTS
from memguard_callbacks.diagnosis.words import words_of
from memguard_callbacks.events import tell
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.tpu import stacks
from memguard_callbacks.tpu.diagnose import (
    STACKS,
    Problem,
    TpuDiagnosis,
    diagnose_tpu,
    tensorflow_without_tpu,
)
from memguard_callbacks.tpu.errors import TpuError

_GIVE_A_NAME = 'For a TPU on another machine, pass name="..." or set TPU_NAME.'


def connect_tpu(
    stack: str | None = None,
    *,
    name: str | None = None,
    fallback: bool = False,
    timeout: float | None = None,
) -> stacks.Connection:
    """Connect to the TPU, or raise `TpuError` with the cause and its fix.

    Args:
        stack: "tensorflow", "jax" (Keras on JAX) or "torch_xla". By default, the one imported.
        name: For TensorFlow, a TPU on other machines: its name, or a `grpc://` address.
        fallback: Without a usable TPU, log the reason and go on with the GPUs or the CPU.
        timeout: Seconds to wait. By default 15 for a name's lookup, and 120 for a TPU to start.

    Returns:
        For TensorFlow, a `tf.distribute.Strategy`. For JAX, a `keras.distribution.DataParallel`,
        already set as Keras's distribution. For torch_xla, a `torch.device`.
    """
    _check_arguments(stack, name, fallback, timeout)
    diagnosis = diagnose_tpu()
    stack = stack or ("tensorflow" if name else _stack_in_use())
    if stack in (None, "tensorflow") and (name := name or _name_from_environment(diagnosis)):
        stack = "tensorflow"
    try:
        return _connect(stack, name, diagnosis, timeout)
    except TpuError as error:
        # A framework that is still starting holds its own lock, and would hang the fallback.
        if not fallback or isinstance(error.__cause__, stacks.StillStarting):
            raise
        reason = str(error)
    result, device = stacks.FALL_BACK[stack or _default_stack()]()
    tell(f"Falling back to the {device}. {' '.join(reason.split())}")
    return result


def _connect(
    stack: str | None, name: str | None, diagnosis: TpuDiagnosis, timeout: float | None
) -> stacks.Connection:
    if name in (None, "local"):
        _check_local_chips(stack, diagnosis)
    stack = stack or _default_stack()
    try:
        if stack == "tensorflow":
            return stacks.connect_tensorflow(name or "local", timeout)
        return stacks.connect_jax(timeout) if stack == "jax" else stacks.connect_torch_xla(timeout)
    except TpuError:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {str(error).strip()}"
        raise _error(_explain(error, stack, diagnosis), f"{stack} said: {said}") from error


def _check_local_chips(stack: str | None, diagnosis: TpuDiagnosis) -> None:
    """Raise TpuError if no local chip is free: such a start could hang or abort the process."""
    problems = {problem.code: str(problem) for problem in diagnosis.problems}
    if "no_tpu" in problems:
        raise _error(problems["no_tpu"], _GIVE_A_NAME if stack == "tensorflow" else "")
    shares_host = "TPU_VISIBLE_CHIPS" in os.environ or "TPU_VISIBLE_DEVICES" in os.environ
    if "in_use" in problems and not shares_host:
        raise _error(problems["in_use"])


def _name_from_environment(diagnosis: TpuDiagnosis) -> str | None:
    # Any name but an address is looked up, which a TPU VM's own chips don't need.
    is_pod = os.environ.get("TPU_LOAD_LIBRARY") == "0"
    is_address = (diagnosis.name or "").startswith("grpc://")
    return diagnosis.name if is_pod or is_address or not diagnosis.chips else None


def _explain(error: Exception, stack: str, diagnosis: TpuDiagnosis) -> str:
    words = words_of(str(error))
    cause = next((rule.cause for rule in TPU_START_FAULTS if any(rule.matches(words))), None)
    suspects = [problem for problem in diagnosis.problems if stack in problem.stacks]

    def known(code: str, otherwise: str) -> str:
        return " ".join(str(problem) for problem in suspects if problem.code == code) or otherwise

    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed. Install it, or pass another `stack`."
    if isinstance(error, stacks.LookupFailed):
        return (
            "The TPU's name could not be looked up. That needs Google Cloud's metadata server and "
            'TPU API. Check the name; on a TPU VM pass name="local"; or pass a grpc:// address.'
        )
    if isinstance(error, stacks.StillStarting):
        return (
            "The TPU did not start in time. Where the cloud's metadata server can't be reached, "
            "set TPU_SKIP_MDS_QUERY=1 and TPU_ACCELERATOR_TYPE. On a pod, start all hosts "
            "together. Or pass a longer `timeout`. Restart Python before trying again."
        )
    if cause == "tpu_unsupported":
        return str(tensorflow_without_tpu())
    if cause == "tpu_busy":
        return known("in_use", "Another process holds the TPU. `sudo fuser /dev/vfio/*` names it.")
    if cause == "tpu_addresses":
        return "The TPU's worker addresses are wrong. Unset TPU_PROCESS_ADDRESSES, and restart."
    if cause == "tpu_library":
        package = "tensorflow-tpu" if stack == "tensorflow" else f"{stack}[tpu]"
        fix = f'Run `pip install "{package}"` for the one that does, and restart Python.'
        return known("libtpu", f"libtpu's version doesn't match {stack}'s. {fix}")
    return _list_suspects([problem for problem in suspects if problem.code != "no_tpu"])


def _list_suspects(suspects: list[Problem]) -> str:
    if not suspects:
        return "No known cause fits."
    return "\n".join(f"Likely cause: {problem}" for problem in suspects)


def _error(*lines: str) -> TpuError:
    return TpuError("\n".join(["Could not connect to a TPU.", *filter(None, lines)]))


def _stack_in_use() -> str | None:
    if loaded("torch_xla"):  # Other libraries import Keras in passing, but not this.
        return "torch_xla"
    keras = loaded("keras")
    backend = keras.backend.backend() if keras else os.environ.get("KERAS_BACKEND")
    candidates = [backend] if backend else filter(loaded, ("tensorflow", "jax", "torch"))
    stacks_by_backend = {"tensorflow": "tensorflow", "jax": "jax", "torch": "torch_xla"}
    return stacks_by_backend.get(next(iter(candidates), ""))


def _default_stack() -> str:
    """Pick a stack when none is imported: Keras's own backend, or else what is installed."""
    for package in ("keras", "torch", "tensorflow"):
        if importlib.util.find_spec(package):
            importlib.import_module(package)
            if stack := _stack_in_use():
                return stack
    raise _error(f"No framework that can use one was found. Install one of {', '.join(STACKS)}.")


def _check_arguments(stack: object, name: object, fallback: object, timeout: object) -> None:
    if stack is not None and stack not in STACKS:
        raise ValueError(f"stack must be one of {STACKS}, or None. Received: {stack!r}")
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a TPU's name or address, or None. Received: {name!r}")
    if name is not None and stack not in (None, "tensorflow"):
        raise ValueError(f"Only TensorFlow takes a name. Received: {stack=}, {name=}")
    if not isinstance(fallback, bool):
        raise TypeError(f"fallback must be True or False. Received: {fallback!r}")
    is_number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
    if timeout is not None and not (is_number and 0 < timeout <= threading.TIMEOUT_MAX):  # type: ignore[operator]
        raise ValueError(f"timeout must be seconds above 0, or None. Received: {timeout!r}")
