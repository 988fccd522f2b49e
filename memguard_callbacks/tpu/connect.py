"""`connect_tpu`: each stack's calls that reach a TPU, or the reason why they don't."""

import functools
import importlib.util
import numbers
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from memguard_callbacks.diagnosis.matching import words_of
from memguard_callbacks.diagnosis.rules import TPU_START_FAULTS
from memguard_callbacks.events import tell
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.tpu import TpuError
from memguard_callbacks.tpu.diagnose import (
    STACKS,
    TpuDiagnosis,
    diagnose_tpu,
    tensorflow_without_tpu,
)

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    import torch

_GIVE_A_NAME = 'For a TPU on another machine, pass name="..." or set TPU_NAME.'

T = TypeVar("T")
Connection: TypeAlias = "tf.distribute.Strategy | keras.distribution.Distribution | torch.device"

_LOOKUP_SECONDS = 15
_START_SECONDS = 120

# Initialising a TPU again, as a cell that is run twice would, destroys its variables.
_strategies: dict[str, Connection] = {}


def connect_tpu(
    stack: str | None = None,
    *,
    name: str | None = None,
    fallback: bool = False,
    timeout: float | None = None,
) -> Connection:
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
        if not fallback or isinstance(error.__cause__, StillStarting):
            raise
        reason = str(error)
    result, device = _FALL_BACK[stack or _default_stack()]()
    tell(f"Falling back to the {device}. {' '.join(reason.split())}")
    return result


def _connect(
    stack: str | None, name: str | None, diagnosis: TpuDiagnosis, timeout: float | None
) -> Connection:
    if name in (None, "local"):
        _check_local_chips(stack, diagnosis)
    stack = stack or _default_stack()
    try:
        if stack == "tensorflow":
            return _connect_tensorflow(name or "local", timeout)
        return _connect_jax(timeout) if stack == "jax" else _connect_torch_xla(timeout)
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
    if isinstance(error, LookupFailed):
        return (
            "The TPU's name could not be looked up. That needs Google Cloud's metadata server and "
            'TPU API. Check the name; on a TPU VM pass name="local"; or pass a grpc:// address.'
        )
    if isinstance(error, StillStarting):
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
    likely = [f"Likely cause: {problem}" for problem in suspects if problem.code != "no_tpu"]
    return "\n".join(likely) or "No known cause fits."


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


class LookupFailed(Exception):
    """TensorFlow could not turn a TPU's name into addresses."""


class StillStarting(TimeoutError):
    """The call goes on in its thread."""


def _connect_tensorflow(name: str, timeout: float | None) -> Connection:
    import tensorflow as tf

    def look_up() -> Any:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        resolver.cluster_spec()
        return resolver

    if name not in _strategies:
        try:
            resolver = _within(timeout or _LOOKUP_SECONDS, look_up)
        except Exception as error:
            raise LookupFailed(f"looking up {name!r}: {error}") from error
        # On this thread, whose default device it sets.
        tf.config.experimental_connect_to_cluster(resolver)
        initialize = functools.partial(tf.tpu.experimental.initialize_tpu_system, resolver)
        _within(timeout or _START_SECONDS, initialize)
        _strategies[name] = tf.distribute.TPUStrategy(resolver)
    return _strategies[name]


def _connect_jax(timeout: float | None) -> Connection:
    import jax

    return _distribute_keras(_within(timeout or _START_SECONDS, lambda: jax.devices("tpu")))


def _connect_torch_xla(timeout: float | None) -> Connection:
    def start() -> Any:
        import torch_xla  # On a TPU VM, the import itself asks the metadata server.

        if (device_type := torch_xla.runtime.device_type()) != "TPU":
            raise RuntimeError(f"its device type is {device_type}, from PJRT_DEVICE or by default")
        torch_xla.devices()
        return torch_xla

    return _within(timeout or _START_SECONDS, start).device()


def _tensorflow_without_tpu() -> tuple[Connection, str]:
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    strategy = tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()
    return strategy, "GPU" if gpus else "CPU"


def _jax_without_tpu() -> tuple[Connection, str]:
    import jax

    try:
        devices = jax.devices()
    except RuntimeError:  # On a TPU VM, JAX insists on the TPU.
        jax.config.update("jax_platforms", "cpu")
        devices = jax.devices()
    return _distribute_keras(devices), devices[0].platform.upper()


def _torch_without_tpu() -> tuple[Connection, str]:
    import torch

    has_gpu = torch.cuda.is_available()
    return torch.device("cuda" if has_gpu else "cpu"), "GPU" if has_gpu else "CPU"


_FALL_BACK: dict[str, Callable[[], tuple[Connection, str]]] = {
    "tensorflow": _tensorflow_without_tpu,
    "jax": _jax_without_tpu,
    "torch_xla": _torch_without_tpu,
}


def _distribute_keras(devices: list[object]) -> Connection:
    if not loaded("keras"):
        os.environ["KERAS_BACKEND"] = "jax"
    import keras

    if (backend := keras.backend.backend()) != "jax":
        raise TpuError(
            f"Keras is already running on {backend}. Restart Python, and set "
            'os.environ["KERAS_BACKEND"] = "jax" before importing it.'
        )
    distribution = keras.distribution.DataParallel(devices=devices)
    keras.distribution.set_distribution(distribution)
    return distribution


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Return `call()`, or raise StillStarting after `seconds`.

    The frameworks' lookups have no timeout, so it runs on a daemon thread that can be left waiting.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="memguard-tpu", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise StillStarting(f"no answer within {seconds:g} s")
    return outcome.result()
