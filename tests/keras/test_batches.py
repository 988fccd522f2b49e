"""Telling batches apart by their shapes, and cutting JAX's."""

from tests.support.children import KERAS_STACKS, on_stacks


@on_stacks(*KERAS_STACKS)
def test_a_signature_changes_with_any_shape_or_type_and_with_no_value(stack):
    from keras import ops

    from memguard_callbacks.adapters.keras.engine import signature

    class Batches(list):
        """As Keras wraps an epoch's last few."""

    def batch(length=3, dtype="int32", make=ops.zeros):
        return Batches([({"ids": make((2, length), dtype), "absent": None}, make((2,)))])

    assert signature(batch()) == signature(batch(make=ops.ones))
    assert len({signature(b) for b in (batch(), batch(length=4), batch(dtype="float32"))}) == 3


@on_stacks("jax")
def test_a_microbatch_keeps_its_type_and_is_cut_without_compiling(stack):
    import jax
    import jax.numpy as jnp
    import numpy as np

    from memguard_callbacks.adapters.keras.jax.arrays import JaxArrays

    compiled = []
    arrays = [jnp.arange(12).reshape(6, 2).astype(kind) for kind in ("int8", "bfloat16", "bool")]
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event) if "compile" in event else None
    )
    for array in arrays:
        for rows in (range(1, 4), [5, 0]):
            microbatch = JaxArrays().take(array, rows)
            assert isinstance(microbatch, jax.Array)
            np.testing.assert_array_equal(microbatch, np.asarray(array)[list(rows)], strict=True)
    assert not compiled

    keys = jax.random.split(jax.random.key(0), 6)
    assert (JaxArrays().take(keys, [5, 0]) == keys[np.array([5, 0])]).all()
    assert compiled, "Compiling is no longer noticed."
