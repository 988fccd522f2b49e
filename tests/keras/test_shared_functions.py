"""The guard leaves alone the functions of a backend that the whole process shares."""

from tests.support.children import on_stacks
from tests.support.outcomes import assert_pieces_add_up, new_guard


@on_stacks("jax")
def test_device_put_is_jaxs_own_while_batches_are_fetched(stack):
    import jax

    from tests.support.keras_jobs import job, mlp, table

    own, seen = jax.device_put, []

    def batches():
        for _ in range(8):
            seen.append(jax.device_put)
            yield table(4)

    job(lambda: mlp(fails_in=None), batches, fit={"epochs": 1})([new_guard()])
    assert seen == [own] * 8


@on_stacks("torch")
def test_a_masked_mean_is_followed_without_patching_torch(stack):
    import torch

    from tests.keras.cases import padded_tokens, per_row_loss, tagger
    from tests.support.keras_jobs import job

    def functions():
        names = "__truediv__", "div", "mean", "backward"
        return (*(getattr(torch.Tensor, name) for name in names), torch.div, torch.mean)

    own, seen = functions(), set()

    def loss(labels, logits):
        seen.add(functions())
        losses, mask = per_row_loss(labels, logits), labels > 0
        total, count = (losses * mask).sum(), mask.sum()
        return total / count + torch.div(total, count) + losses[mask].mean()

    assert_pieces_add_up(job(tagger(False), padded_tokens, loss=loss), stack, split_step="first")
    assert seen == {own}


@on_stacks("torch")
def test_a_mean_under_a_checkpoint_is_recomputed_as_it_was_computed(stack):
    import keras
    from torch.utils.checkpoint import checkpoint

    from tests.support.keras_jobs import job, mlp

    class Scaled(keras.layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight((8,), "ones")

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return checkpoint(lambda x: x * self.scale.value.mean(), x, use_reentrant=False)

    assert_pieces_add_up(job(lambda: mlp(Scaled())), stack, split_step="first")
