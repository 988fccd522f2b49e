"""`MemGuard.protect` for torch modules: finding the steps in code that the guard is not given.

A step begins with a call of a protected model. It takes in the further calls and the loss, and ends
with its backward pass. One without a graph ends with its `no_grad` block, or at the next call.
"""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Protocol, cast

import torch
from torch import nn

from memguard_callbacks import nests
from memguard_callbacks.adapters.loop import entries
from memguard_callbacks.adapters.loop.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.loop.saves import guarding_saves
from memguard_callbacks.adapters.loop.trainer import LoopRun, LoopTrainer, LoopView, Models, View
from memguard_callbacks.adapters.loop.updates import guarding_updates
from memguard_callbacks.adapters.torch_shared.prefetching import Prefetching
from memguard_callbacks.adapters.torch_shared.runner import StepRunner, trainers_runner
from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.events import EventLog, in_brief, log_errors
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import NewRun, Run
from memguard_callbacks.settings import Settings
from memguard_callbacks.torch_engine.operators import is_compiling, is_in_backward
from memguard_callbacks.torch_engine.protection import Protection
from memguard_callbacks.torch_engine.watch import Watch

_NOT_A_FUNCTION = "of a protected model, whose code only guard.loop can run again"
_ON_XLA = "of a protected model on torch_xla, where only guard.loop can"
# Beyond these, the graph that an earlier call has left is not waiting for a backward pass.
_MOST_CALLS_WITHOUT_A_GRAPH, _MOST_OPERATORS_AFTER_A_CALL = 8, 256
_AMPLE = 10


class Folds(Protocol):
    """What this needs of `folds.Folds`."""

    on_change: list[Callable[[], None]]


class _Graph:
    """Lives as long as the autograd graph of one call does."""


class ProtectedModels:
    """The torch models that one guard protects, held weakly. Their first call opens a run."""

    def __init__(self, new_run: NewRun, settings: Settings, log: EventLog, folds: Folds) -> None:
        self._new_run, self._settings, self._log = new_run, settings, log
        folds.on_change.append(lambda: None if self.lock.locked() else self.end_run())
        self._models = Models()
        self._patches: ExitStack | None = None
        self._loop: LoopRun | None = None
        self.lock = threading.Lock()
        """Held within a call. Those within it, and those of other threads, pass by."""
        self._process, self._thread = os.getpid(), 0
        self._host: tuple[Run, View] | None = None
        self.error: BaseException | None = None
        """What the latest step of a joined run has run out of memory with."""
        self._is_off = self._is_in_step = False
        self._graphs: list[weakref.ref[_Graph]] = []
        self._calls_without_a_graph = self._operators_after_call = 0

    def add(self, model: nn.Module) -> None:
        """Guard a model from now on."""
        try:
            PRIVATE_NAMES.check("protect", module=model)
        except (AttributeError, ImportError) as error:
            return self._turn_off(error)
        if not self._is_in_step:  # What earlier steps have needed says nothing of this model.
            self.end_run()
        if self._patches is None:
            self._patches = self._install()
        earlier = entries.listener_of(model)  # As when a notebook's cell is run again.
        if isinstance(earlier, ProtectedModels) and earlier is not self:
            earlier.remove(model)
        entries.listen(model, self)
        self._models.add(model)
        weakref.finalize(model, self._forget_if_all_are_gone).atexit = False
        if self._loop:
            self._loop.runner.forget_model()

    def remove(self, model: nn.Module) -> None:
        """Stop guarding a model, which another guard is taking over."""
        self.end_run()
        self._models.remove(model)
        self._forget_if_all_are_gone()

    def join(self, run: Run, view: View) -> None:
        """Count the steps as part of a `guard.epochs` run, until that ends."""
        self._host = run, view
        run.cleanup.callback(self._leave_host)

    def end_run(self, error: BaseException | None = None) -> None:
        """End the current step, and the run unless `guard.epochs` owns it."""
        if (loop := self._open_loop()) is None:
            return
        if error is None:
            self._end_step()
        if self._host:
            self.error = error or self.error
            loop.runner.forget_model()
        else:
            self._drop_loop()
            loop.run.close(error)

    def _leave_host(self) -> None:
        self._host = self.error = None
        self._drop_loop()

    def _drop_loop(self) -> None:
        self._loop, self._graphs, self._is_in_step = None, [], False

    def _install(self) -> ExitStack:
        with ExitStack() as patches:
            enter = patches.enter_context
            enter(entries.following_wrappers(self))
            enter(patch(torch.autograd, "_engine_run_backward", self._on_backward))
            if self._settings.retry_oom:
                enter(patch(torch.no_grad, "__exit__", self._on_no_grads_end))
                enter(guarding_updates(self._runner_for, self._on_error))
            if self._settings.check_disk:
                enter(guarding_saves(self._models, self._settings, self._log))
            Prefetching(self._log, patches, log_errors)  # Workers start before the first call.
            return patches.pop_all()

    def _forget_if_all_are_gone(self) -> None:
        if self._patches and not self._models.alive():
            patches, self._patches = self._patches, None
            patches.close()

    # The run

    def _open_loop(self) -> LoopRun | None:
        if self._loop and (self._loop.run.status != "running" or self._process != os.getpid()):
            self._drop_loop()
        return self._loop

    def _loop_for(self, trains: bool) -> LoopRun | None:
        """Return the run for a step, opening one if needed; None if protection is off here."""
        if (loop := self._open_loop()) and (loop.run.task == "fit" or not trains):
            return loop
        self.end_run()
        try:
            is_left_alone = self._is_off or torch.utils.data.get_worker_info()
            self._loop = None if is_left_alone else self._open(trains)
        except Exception as error:
            self._turn_off(error)
        return self._loop

    def _turn_off(self, error: Exception) -> None:
        self._is_off = True
        message = f"protect is off: it failed with this torch ({in_brief(error)}). The run goes on."
        self._log.record("unguarded", message, features=["protect"])

    def _open(self, trains: bool) -> LoopRun:
        own = LoopView(self._models)
        run, view = self._host or (self._new_run(own, "fit" if trains else "predict"), own)
        loop = LoopRun(run, view, LoopTrainer(self._models, in_process_group()), self.end_run)
        self._process = os.getpid()
        if not isinstance(loop.runner.protection, Protection):
            loop.obstacle, loop.retries = _ON_XLA, False
        if self._host:
            return loop
        run.status_if_abandoned = "finished"
        atexit.register(self._on_exit)
        run.cleanup.callback(atexit.unregister, self._on_exit)
        if shell := loaded("IPython") and loaded("IPython").get_ipython():
            shell.events.register("post_run_cell", self._on_cell_end)
            run.cleanup.callback(shell.events.unregister, "post_run_cell", self._on_cell_end)
        run.start(lambda: bool(self._models.alive() or self._watch))
        return loop

    def _on_exit(self) -> None:
        self.end_run(getattr(sys, "last_value", None))

    def _on_cell_end(self, result: Nest) -> None:
        """End the run with a notebook's cell, unless a live graph has offloaded tensors."""
        error, watch = result and result.error_in_exec, self._watch
        if error or not (watch and watch.tape.evicted and self._has_graph()):
            self.end_run(error)

    @property
    def _watch(self) -> Watch | None:
        protection = self._loop and self._loop.runner.protection
        return protection.watch if isinstance(protection, Protection) else None

    def _take_turn(self) -> bool:
        """Take the lock, unless within a call or backward, or another thread has a watch."""
        if is_in_backward() or not self.lock.acquire(blocking=False):
            return False
        if (thread := threading.get_ident()) != self._thread and self._watch:
            self.lock.release()
            return False
        self._thread = thread
        return True

    # Calls, backward passes and updates

    def on_call(
        self, module: nn.Module, call: Function, args: tuple[Nest, ...], kwargs: dict[str, Nest]
    ) -> Output:
        """Run a call as the beginning of a step, or as a further part of the one under way."""
        if torch._C._is_tracing() or torch.compiler.is_compiling() or not self._take_turn():
            return call(*args, **kwargs)
        whole, batch = functools.partial(call, *args, **kwargs), [*args, *kwargs.values()]
        try:
            if runner := trainers_runner():
                return runner.run_between_steps(batch, whole)
            trains = torch.is_grad_enabled()
            if (loop := self._loop_for(trains)) is None:
                return whole()
            if is_first := not (self._graphs and self._goes_on()):
                if self._is_in_step:
                    self._end_step()
                self.error = None
                loop.begin_step(trains)
            if not loop.retries:
                return loop.runner.run_unguarded(whole, loop.obstacle)
            protection, self._is_in_step = cast(Protection, loop.runner.protection), True
            protection.add_call("training" if trains else "prediction", id(module), batch, is_first)
            if protection.watch:
                self._follow(protection.watch)
            output = loop.runner.run_part(whole, _NOT_A_FUNCTION)
            self._operators_after_call = 0
            if not (trains and self._note_graph(output)):
                self._calls_without_a_graph += 1
                if not self._graphs and not protection.is_active:
                    self._end_step()
            return output
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self.lock.release()

    def _on_backward(self, original: Function, /, *args: Nest, **kwargs: Nest) -> Nest:
        loop, graphs = self._loop, self._graphs
        is_ours = self._is_in_step and (not graphs or graphs[-1]() or self._has_graph())
        if not (loop and is_ours) or is_compiling() or not self._take_turn():
            return original(*args, **kwargs)
        try:
            backward = functools.partial(original, *args, **kwargs)
            gradients = loop.runner.run_part(backward, _NOT_A_FUNCTION)
            self._operators_after_call = 0
            if not args[2]:  # `retain_graph`
                self._end_step()
            return gradients
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self.lock.release()

    def _runner_for(self, optimizer: torch.optim.Optimizer) -> StepRunner | None:
        """Return the runner for an optimizer's update, if it is a protected model's."""
        if trainers_runner() or not self._models.are_updated_by(optimizer) or not self._take_turn():
            return None
        try:
            if self._is_in_step:
                self._end_step()
            loop = self._loop_for(trains=True)
            return loop.runner if loop and loop.retries else None
        finally:
            self.lock.release()  # The update's closure may call the model.

    def _on_error(self, error: BaseException) -> None:
        """End the step on any error, and the whole run on an OOM or an interrupt."""
        self._graphs, self._is_in_step = [], False
        if (loop := self._loop) and (
            not isinstance(error, Exception) or loop.runner.attempts.oom_resource(error)
        ):
            self.end_run(error)

    # The step's end

    def _note_graph(self, output: Output) -> bool:
        graph, is_tensor = _Graph(), isinstance(output, torch.Tensor)
        leaves = [output] if is_tensor else (leaf for _, leaf in nests.leaves(output))
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and (node := leaf.grad_fn):
                node.metadata[id(graph)] = graph
        self._graphs.append(weakref.ref(graph, self._on_graphs_death))
        del graph
        if self._graphs[-1]() is None:
            self._graphs.pop()
            return False
        return True

    def _has_graph(self) -> bool:
        return any(graph() for graph in self._graphs)

    def _goes_on(self) -> bool:
        """Return whether the step under way waits for a backward pass through all its calls."""
        if not self._graphs or self._calls_without_a_graph >= _MOST_CALLS_WITHOUT_A_GRAPH:
            return False
        return self._graphs[0]() is not None and self._graphs[-1]() is not None

    def _end_step(self) -> None:
        self._graphs, self._calls_without_a_graph = [], 0
        if self._is_in_step and self._loop:
            self._is_in_step = False
            self._loop.runner.protection.finish()

    def _end_step_between_calls(self) -> None:
        if not (self._watch and self._watch.is_busy) and self._take_turn():
            try:
                self._end_step()
                if self._watch:
                    self._loop.runner.protection.close_if_idle()  # type: ignore[union-attr]
            finally:
                self.lock.release()

    # While a watch is open

    def _follow(self, watch: Watch) -> None:
        """Hook the watch's operators between calls, and the ends of `inference_mode` blocks."""
        if watch.around_operator is None:
            watch.around_operator = self._on_operator
            watch.follow_inference_mode(self._after_block)

    def _on_operator(self, operator: Callable[[], Nest]) -> Nest:
        loop, watch = self._loop, self._watch
        if not (loop and watch and self._is_in_step) or self.lock.locked() or is_in_backward():
            return operator()
        try:
            results = loop.runner.attempts.limited(operator)
        except Exception as error:
            if loop.runner.attempts.oom_resource(error):
                with self.lock:
                    with suppress(Exception):  # That is this error, with its reason.
                        loop.runner.refuse(error)
                    self._on_error(error)
            elif not watch.tape.evicted:
                watch.after_operator(self._end_step_between_calls)
            raise
        self._operators_after_call += 1
        if self._operators_after_call == _MOST_OPERATORS_AFTER_A_CALL and _has_ample_room(watch):
            watch.after_operator(self._end_step_between_calls)
        return results

    def _on_no_grads_end(self, original: Function, block: object, /, *error: Nest) -> None:
        original(block, *error)
        if self._loop and not is_compiling():
            self._after_block()

    def _after_block(self) -> None:
        if self._watch and torch.is_grad_enabled() and not self._graphs:
            self._end_step_between_calls()

    def _on_graphs_death(self, _: object) -> None:
        """End the step once its last autograd graph is freed, at any time and on any thread."""
        is_own_thread = self._thread == threading.get_ident() and not self.lock.locked()
        if is_own_thread and (watch := self._watch) and not self._has_graph():
            watch.after_operator(self._end_step_between_calls)


def _has_ample_room(watch: Watch) -> bool:
    """Return whether the step so far would fit many times over in what is left."""
    pager, needs = watch.pager, watch.tape.peak.items()
    return not pager.keeps_budget and all(_AMPLE * n < pager.room(d).left() for d, n in needs)
