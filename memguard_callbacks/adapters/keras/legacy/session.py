"""Follows a tf-keras run, and stands in for its step functions. Their graphs run as Keras 3's."""

from typing import Any, NamedTuple

import tf_keras
from tf_keras.src.utils import generic_utils

from memguard_callbacks.adapters.keras.engine import StepKind
from memguard_callbacks.adapters.keras.legacy.checkpoints import TfKerasSaves
from memguard_callbacks.adapters.keras.session import KerasSession
from memguard_callbacks.adapters.keras.tensorflow.graph_mode import GraphEngine, GraphRunner
from memguard_callbacks.adapters.keras.tensorflow.graph_step import GraphStep
from memguard_callbacks.aliases import Batch, Output
from memguard_callbacks.dual_callback import DualCallback
from memguard_callbacks.frameworks.tensorflow import has_servers
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.recovery.errors import unsupported
from memguard_callbacks.run import Run

# For a callback with batch hooks, tf-keras waits for each step's logs, and under
# ParameterServerStrategy refuses to train. The guard's do nothing.
for _kind in ("train", "test", "predict"):
    generic_utils.default(getattr(DualCallback, f"on_{_kind}_batch_end"))


class _Fetched(NamedTuple):
    """Stands in for the iterator that tf-keras's graph would read its batch from."""

    batch: Batch

    def __next__(self) -> Batch:
        return self.batch


class TfKerasEngine(GraphEngine):
    def find_graph(self, function: Function) -> GraphStep:
        return GraphStep(self.model, self.kind, function, traces_spec=True)

    def argument(self, batch: Batch) -> Batch:
        return _Fetched(batch)


class TfKerasRunner(GraphRunner):
    def __init__(self, run: Run, model: tf_keras.Model) -> None:
        super().__init__(run, model)
        self._reason = unsupported(self.obstacle() or "")
        # Steps are only scheduled. A worker's error may surface when they are waited for.
        if (coordinator := model._cluster_coordinator) is not None:
            run.cleanup.enter_context(patch(coordinator, "join", self._join))

    def new_engine(self, kind: StepKind) -> TfKerasEngine:
        return TfKerasEngine(self.model, kind, self.attempts, self.arrays)

    def obstacle(self) -> str | None:
        if has_servers(self.model):
            return "under ParameterServerStrategy"
        if self._replicas.on_tpu:
            return "of tf-keras on a TPU"
        return super().obstacle()

    def obstacle_in(self, kind: StepKind, function: Function) -> str | None:
        steps = self.model.steps_per_execution
        if self.model.autotune_steps_per_execution or (steps is not None and steps > 1):
            return "of tf-keras with steps_per_execution above 1"
        if self.engine(kind).is_eager:
            return "of tf-keras that runs eagerly"
        own = getattr(function, "python_function", function).__module__.startswith("tf_keras.")
        return None if own else super().obstacle_in(kind, function)

    def call_without_retry(self, reason: str, function: Function, *args: Any) -> Output:
        self._reason = reason
        return super().call_without_retry(reason, function, *args)

    def _join(self, join: Function) -> None:
        try:
            self.attempts.refusing(self._reason, join) if self._run.settings.retry_oom else join()
        except BaseException as error:
            if not self.ends_epoch(error):
                self._run.close(error)
            raise


class TfKerasSession(KerasSession):
    saves = TfKerasSaves

    def backend(self) -> str:
        return "tensorflow"

    def new_runner(self, run: Run) -> TfKerasRunner:
        return TfKerasRunner(run, self.model)
