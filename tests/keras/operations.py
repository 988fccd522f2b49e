"""Functions that between them use each operation that has a batching rule."""

import numpy as np

_random = np.random.default_rng(0)


def numbers(*shape, dtype="float32"):
    """Between 0.1 and 0.9, where most functions are defined."""
    if dtype in ("int32", "bool"):
        return _random.integers(1 if dtype == "int32" else 0, 3, shape).astype(dtype)
    return _random.uniform(0.1, 0.9, shape).astype(dtype)


def in_tensorflow():
    import tensorflow as tf
    from tensorflow.python.framework import op_def_registry

    from memguard_callbacks.graph_engine.tensorflow.batching_rules import _ELEMENTWISE

    def given(*shape, dtype="float32"):  # Or the reader would take it for a constant.
        return tf.raw_ops.GuaranteeConst(input=numbers(*shape, dtype=dtype))

    def with_gradients(function, *inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = tf.sin(function(*inputs))
        return output, tape.gradient(output, inputs)

    def elementwise(name):
        arguments = op_def_registry.get(name).input_arg
        kind = "complex64" if name in ("ComplexAbs", "Conj", "Imag", "Real") else "float32"
        kind = {"Bitwi": "int32", "Logic": "bool"}.get(name[:5], kind)
        inputs = {x.name: given(6, dtype=kind) for x in arguments}
        return getattr(tf.raw_ops, name)(**inputs)

    x, images, volumes = given(6, 4, 3), given(6, 4, 4, 4), given(6, 4, 4, 4, 2)
    ids, mask, nn = given(6, 4, 3, dtype="int32"), given(6, 4, 3, dtype="bool"), tf.nn
    raw, seed = tf.raw_ops, given(2, dtype="int32")
    apart = {"AddN", "Cast", "Identity", "SelectV2"}
    results = [*map(elementwise, sorted(_ELEMENTWISE - apart))]
    results += [
        tf.add_n([x, x * given(6, 1, 3), x + given(3)]),
        tf.cast(ids, "float32"),
        (tf.where(mask[:, :1], x, 0.0), raw.Select(condition=mask, x=x, y=-x)),
        [f(x, axis) for f in (tf.reduce_max, tf.reduce_min, tf.reduce_prod) for axis in (0, 1)],
        [f(x, [0, -1], keep) for f in (tf.reduce_sum, tf.reduce_mean) for keep in (False, True)],
        (tf.reduce_mean(ids, 0), tf.reduce_all(mask, 1), tf.reduce_any(mask, -1)),
        (tf.argmax(x, 1), tf.argmin(x, -1), tf.math.top_k(x, 2), tf.one_hot(ids, 4, axis=1)),
        (tf.reshape(x, (24, 3)), tf.reshape(x, (3, 2, 12)), tf.squeeze(tf.expand_dims(x, 1), 1)),
        (tf.transpose(x, (2, 0, 1)), tf.tile(x[:, :1], (1, 4, 2)), tf.fill((6, 4, 3), x[0, 0, 0])),
        (
            tf.broadcast_to(x[:, :1], (2, 6, 4, 3)),
            tf.reverse(x, [1]),
            tf.slice(x, (0, 1, 0), (6, 2, 3)),
        ),
        (tf.concat([x, -x], 1), tf.split(x, 2, 1), tf.split(x, [1, 2], -1)),
        (tf.stack([x, -x], 1), tf.unstack(x, axis=1), tf.cumsum(x, 1), tf.math.cumprod(x, -1)),
        (nn.softmax(x), nn.log_softmax(x), tf.signal.irfft(tf.signal.rfft(images))),
        (tf.pad(x, [[0, 0], [1, 0], [0, 0]]), tf.pad(x, [[1, 0], [0, 0], [0, 0]], "CONSTANT", 2)),
        (tf.gather(x, ids[:2, 0], axis=1), tf.gather(x, ids, axis=2, batch_dims=1)),
        tf.math.unsorted_segment_sum(images, ids[..., 0], 3),
        tf.reverse_sequence(tf.transpose(x, (1, 0, 2)), ids[:, 0, 0], 0, 1),
        (nn.depth_to_space(images, 2), nn.space_to_depth(images, 2)),
        tf.image.extract_patches(images, (1, 2, 2, 1), (1,) * 4, (1,) * 4, "SAME"),
        raw.SoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=x[:, 1]),
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x[:, 0], labels=ids[:, 0, 0]),
        (
            raw.BatchMatMul(x=x, y=x, adj_y=True),
            raw.BatchMatMulV3(x=x, y=given(3, 2), Tout="float32"),
        ),
        [
            raw.ImageProjectiveTransformV3(
                images=images,
                transforms=given(count, 8),
                output_shape=(4, 4),
                fill_value=0.0,
                interpolation="BILINEAR",
            )
            for count in (1, 6)
        ],
        [
            draw(shape, seed, dtype=kind)
            for draw in (tf.random.stateless_uniform, tf.random.stateless_normal)
            for shape, kind in [((6, 8), "float32"), ((6, 5, 3), "float32"), ((1, 6, 3), "float64")]
        ],
    ]
    differentiated = [
        (lambda x: x[:, None, ::2, ..., 0] + x[..., 1:2, 1][:, None], x),
        (lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0]], "REFLECT"), x),
        (nn.bias_add, x, given(3)),
        (tf.matmul, x[:, 0], given(3, 4)),
        (tf.matmul, x, given(1, 3, 4)),
        (lambda a, b: tf.einsum("...ij,kj->k...i", a, b), x, given(2, 3)),
        (lambda x, w: nn.conv2d(x, w, 2, "SAME"), images, given(3, 3, 4, 2)),
        (lambda x, w: nn.conv3d(x, w, (1,) * 5, "SAME"), volumes, given(2, 2, 2, 2, 2)),
        (lambda x, w: nn.depthwise_conv2d(x, w, (1,) * 4, "SAME"), images, given(3, 3, 4, 1)),
        (lambda x: nn.avg_pool(x, 2, 1, "SAME") + nn.max_pool(x, 2, 1, "SAME") + nn.lrn(x), images),
        (lambda x: nn.avg_pool(x, 2, 1, "SAME") + nn.max_pool(x, 2, 1, "SAME"), volumes),
        (
            lambda x: sum(
                tf.image.resize(x, (5, 5), m) for m in ("bicubic", "bilinear", "nearest")
            ),
            images,
        ),
        (
            lambda x, w: tf.compat.v1.nn.fused_batch_norm(x, w, w, w, w, is_training=False)[0],
            images,
            given(4),
        ),
    ]
    return results + [with_gradients(*case) for case in differentiated]


def in_jax():
    import jax
    import jax.numpy as jnp
    from jax import lax

    def given(*shape, dtype="float32"):  # Or the reader would take it for a constant.
        return lax.optimization_barrier(jnp.asarray(numbers(*shape, dtype=dtype)))

    def with_gradients(function, *inputs):
        output, backward = jax.vjp(function, *inputs)
        return backward(jnp.sin(output))

    def convolution(groups):
        layout = "NHWC", "HWIO", "NHWC"
        options = {"dimension_numbers": layout, "feature_group_count": groups}
        return lambda x, w: lax.conv_general_dilated(x, w, (2, 2), "SAME", **options)

    def recurrence(steps, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, steps[0], steps)[1]

    x, images = given(6, 4, 3), given(6, 4, 4, 4)
    ids, mask = given(6, 4, 3, dtype="int32"), given(6, 4, 3, dtype="bool")
    unary = """abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma
        erf erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg round rsqrt
        sign sin sinh sqrt square tan tanh"""
    binary = "add atan2 div eq ge gt igamma igammac le lt max min mul ne nextafter pow rem sub"
    of_integers = """bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic
        shift_right_logical"""
    row = x[:, 0, 0]
    pair = lax.complex(row, -row)
    results = [
        [getattr(lax, name)(row) for name in unary.split()],
        [getattr(lax, name)(row, row[::-1]) for name in binary.split()],
        [getattr(lax, name)(ids[0, 0], ids[1, 0]) for name in of_integers.split()],
        (pair.real, pair.imag, pair.conj(), ~mask, x**3, lax.clamp(0.3, x, 0.6), jnp.copy(x)),
        (lax.polygamma(1.0, row), lax.reduce_precision(x, 5, 5), jnp.where(mask, x, 0), 1.0 * ids),
        (lax.bitcast_convert_type(x, "int32"), jax.ad_checkpoint.checkpoint_name(x, "x")),
        [f(x, axis) for f in (jnp.max, jnp.min, jnp.prod, jnp.sum, jnp.argmax) for axis in (0, 1)],
        (x.argmin(-1), mask.all(1), mask.any(-1), lax.top_k(x, 2), jnp.sort(x, 1), x[:, ::-1]),
        [f(x, 1) for f in (lax.cumlogsumexp, lax.cummax, lax.cummin, lax.cumprod, lax.cumsum)],
        (x.reshape(24, 3), x.reshape(3, 2, 12), x[:, :1].squeeze(1), x.transpose(2, 0, 1)),
        (jnp.concatenate([x, -x], 1), jnp.split(x, 2, 1), jnp.stack([x, -x], 1), jnp.tile(x, 2)),
        (jnp.unstack(x, axis=1), jnp.broadcast_to(x[:, :1], (2, 6, 4, 3))),
        x[:, :1] * x[:1],
        jax.random.bits(jax.random.key(ids[0, 0, 0]), (6, 4, 3), "uint32"),
        jax.jvp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1,) * 3, "SAME"), [x], [x]
        ),
        x.at[:, ids[0, :1, 0]].set(1.0),
    ]
    differentiated = [
        (lambda x: x[:, 1:3] * x[:, :2], x),
        (lambda x: lax.dynamic_slice_in_dim(x, ids[0, 0, 0], 2, 1), x),
        (lambda x: jnp.take_along_axis(x, ids, 2), x),
        (lambda table: table[ids], given(3, 4)),
        (lambda a, b: jnp.einsum("bij,bkj->bik", a, b) + a @ b[0].T, x, -x),
        (convolution(1), images, given(3, 3, 4, 2)),
        (convolution(4), images, given(3, 3, 1, 4)),
        (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1,) * 3, "SAME"), x),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "SAME"), x),
        (recurrence, x, given(3, 3)),
    ]
    return results + [with_gradients(*case) for case in differentiated]
