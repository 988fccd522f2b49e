"""Seeded property tests: microbatches of a batch that replicas share use each row once."""

import random

import numpy as np

from memguard_callbacks import MemGuard
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.microbatching.batches import ShardedBatch, SpreadBatch


class Numbers(Arrays):
    def take(self, array, rows):
        return array[np.array(rows, int)]


def test_each_replica_keeps_its_own_rows_however_short_its_shard():
    draw = random.Random(0)
    for _ in range(200):
        lengths = [draw.randint(2, 12), *(draw.randint(0, 12) for _ in range(3))]
        shards = [(np.arange(length) + 100 * index,) for index, length in enumerate(lengths)]
        batch = ShardedBatch(shards, Numbers(), MemGuard().settings)
        cut = sizing.cut(batch.rows, draw.randint(2, batch.rows))
        odd_and_even = [list(range(start, batch.rows, 2)) for start in (0, 1)]
        for microbatches in (cut, odd_and_even):
            taken = [batch.take_shards(microbatch) for microbatch in microbatches]
            for index, (shard,) in enumerate(shards):
                own = [microbatch[index][0] for microbatch in taken]
                assert sorted(np.concatenate(own)) == list(shard)
                assert [len(x) for x in own] == [batch.shard_rows(p)[index] for p in microbatches]
                assert all(
                    len(x) <= len(microbatch)
                    for x, microbatch in zip(own, microbatches, strict=True)
                )
        assert batch.evened().shard_rows(range(2)) == [2] * 4


def test_microbatches_of_a_spread_batch_divide_among_the_replicas():
    batch = SpreadBatch(np.arange(40), Numbers(), MemGuard().settings, replicas=8)
    microbatches = [batch.take(microbatch) for microbatch in sizing.cut(batch.rows, 2)]
    assert [len(microbatch) for microbatch in microbatches] == [24, 16]
    assert list(np.concatenate(microbatches)) == list(range(40))
    assert list(batch.take([4, 0])) == [*range(32, 40), *range(8)]
