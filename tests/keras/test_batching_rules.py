"""Each batching rule, alone and on every axis that it accepts, gives its operation's own result."""

import importlib
import inspect
import re

import numpy as np
import pytest

from memguard_callbacks.graph_engine.program import SUMMED, Program
from tests.keras import operations
from tests.support.children import on_stacks

# Lists, cuDNN, variables and shardings are checked within whole steps. The rest are no operations.
NOT_ALONE = re.compile(
    "Identity$|.*TensorList|Cudnn|ResourceGather|For$|FusedBatchNorm$|sharding_constraint"
)


def rules_of(node):
    """Yield each rule, and the rows that it cuts."""
    found = set()
    for port, value in enumerate(value for value in node.ports if value.kind is not None):
        for axis, size in enumerate(value.shape or ()):
            rule = size > 1 and node.operation.batching_rule(port, axis, size)
            if rule and rule.ports not in found:
                pairs = zip(node.ports, rule.ports, strict=False)
                sizes = [v.shape[at] for v, at in pairs if at not in (None, SUMMED)]
                if (rows := np.gcd.reduce(sizes)) > 1:
                    found.add(rule.ports)
                    yield rule, int(rows)


def whole_and_in_chunks(program, new_chunk, name_of):
    """Trace each node whole and by each of its rules. Return labels, and the arrays for each."""
    ports = list({v: None for node in program.nodes for v in node.ports if v.kind is not None})
    whole = Program([], program.nodes, ports).evaluate([], new_chunk(0, 1, 1))
    known, labels, arrays = dict(zip(ports, whole, strict=True)), [], []
    for node in program.nodes:
        for rule, rows in rules_of(node):
            parts = []
            for chunk in (new_chunk(0, 1, rows), new_chunk(1, rows - 1, rows)):
                inputs = map(chunk.part, map(known.get, node.inputs), node.inputs, rule.inputs)
                parts.append(node.operation.apply(list(inputs), rule, chunk))
            for value, axis, *own in zip(node.outputs, rule.outputs, *parts, strict=False):
                if value.shape is not None:
                    labels.append((name_of(node.operation), axis, rule.ports))
                    arrays.append((known[value], *own))
    return labels, arrays


def check(stack, labels, arrays, is_operation):
    for (name, axis, ports), (whole, *parts) in zip(labels, arrays, strict=True):
        found = (
            sum(parts)
            if axis == SUMMED
            else parts[1]
            if axis is None
            else np.concatenate(parts, axis)
        )
        if axis is not None or not name.startswith("FusedBatchNorm"):  # The rest are placeholders.
            np.testing.assert_allclose(found, whole, 1e-4, 1e-5, err_msg=f"{name} {ports}")
    module = importlib.import_module(f"memguard_callbacks.graph_engine.{stack}.batching_rules")
    strings = " ".join(re.findall(r'"""[^"]+"""|"[^"\n]+"', inspect.getsource(module)))
    named = {word for word in re.findall(r"[\w-]+", strings) if is_operation(word)}
    unchecked = named - {name for name, *_ in labels}
    assert len(named) > 80
    assert all(map(NOT_ALONE.match, unchecked)), unchecked


@on_stacks("tensorflow")
def test_tensorflows_rules(stack):
    import tensorflow as tf

    from memguard_callbacks.graph_engine.tensorflow.program import TensorFlowChunk, program_of

    def traced():
        own, arrays = whole_and_in_chunks(program, TensorFlowChunk, lambda x: x._op.type)
        labels.extend(own)
        return arrays

    function = tf.function(lambda: [operations.in_tensorflow()][:0], autograph=False)
    program, labels = program_of(function.get_concrete_function().graph), []
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    arrays = tf.nest.map_structure(np.asarray, tf.function(traced, autograph=False)())
    check(stack, labels, arrays, lambda word: hasattr(tf.raw_ops, word))


@on_stacks("jax")
def test_jaxs_rules(stack):
    import jax

    from memguard_callbacks.graph_engine.jax.program import program_of
    from memguard_callbacks.graph_engine.jax.stages import JaxChunk

    def traced():
        own, arrays = whole_and_in_chunks(program, lambda *x: JaxChunk(*x, 1), lambda x: x._name)
        labels.extend(own)
        return arrays

    importlib.import_module("jax.ad_checkpoint")
    program, labels = program_of(jax.make_jaxpr(operations.in_jax)()), []
    arrays = jax.device_get(jax.jit(traced)())
    check(stack, labels, arrays, lambda word: hasattr(jax.lax, f"{word.replace('-', '_')}_p"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@on_stacks("tensorflow")
def test_a_draw_is_xlas_own_in_chunks_and_in_a_stage_without_xla(stack, dtype):
    import tensorflow as tf

    from memguard_callbacks.graph_engine.tensorflow.program import TensorFlowChunk, program_of

    def draws(seed):
        kinds = tf.random.stateless_normal, tf.random.stateless_uniform
        return [draw((6, 5, 3), seed, dtype=dtype) for draw in kinds]

    def in_chunks(start, seed, in_xla):
        return program.evaluate([seed], TensorFlowChunk(start, 3, 6, in_xla))

    seed = tf.constant([1, 2])
    concrete = tf.function(draws, jit_compile=True).get_concrete_function(seed)
    program = program_of(concrete.graph, in_xla=True)
    expected = np.float32(concrete(seed))
    assert not np.array_equal(expected[0], np.float32(draws(seed)[0])), "XLA now draws the same."
    np.testing.assert_array_equal(np.float32(tf.function(in_chunks)(0, seed, False)), expected)
    for node in program.nodes:
        if node.outputs[0].shape == (6, 5, 3):
            node.rule = node.operation.batching_rule(len(node.inputs), 0, 6)
            node.outputs[0].axis = 0 if node.rule else None
    for in_xla in (False, True):
        found = tf.function(in_chunks, jit_compile=in_xla)(tf.constant(3), seed, in_xla)
        np.testing.assert_array_equal(np.float32(found), expected[:, 3:])
