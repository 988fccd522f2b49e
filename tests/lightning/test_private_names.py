"""Each private name of Lightning, torch or torchmetrics that the retry relies on."""

import weakref

from tests.support.children import on_stacks


@on_stacks("lightning")
def test_lightning_keeps_logged_values_where_the_adapter_expects(stack):
    from tests.support.lightning_jobs import Classifier, job

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            assert self._current_fx_name == "training_step"
            self.log("seen", 1.0, on_epoch=True)
            entry = self.trainer._results["training_step.seen"]
            held, before = vars(entry)["value"], entry.value.item()
            self.log("seen", 1.0, on_epoch=True)
            assert held.item() == before < entry.value.item()
            assert self.trainer._logger_connector._current_fx == "training_step"
            return self.loss(batch)

    assert job(lambda: Module(fails_in=None), max_epochs=1)([]).steps == 2


@on_stacks("lightning")
def test_torch_and_torchmetrics_behave_as_the_adapter_expects(stack):
    import torch
    import torchmetrics

    from memguard_callbacks.recovery.microbatching.driver import Caveats
    from memguard_callbacks.torch_engine.graphs import free_graph
    from memguard_callbacks.torch_engine.microbatching.probe import (
        batch_norms_in_training,
        independent_rows,
    )
    from memguard_callbacks.torch_engine.undo import VersionWatch

    metric = torchmetrics.SumMetric()
    assert metric(2.0) is metric._forward_cache
    assert [vars(metric)[name] for name in metric._defaults] == [2.0]
    norm = torch.nn.BatchNorm2d(1)
    assert norm._buffers["running_mean"] is norm.running_mean
    assert list(batch_norms_in_training(torch.nn.Sequential(torch.nn.ReLU(), norm))) == ["1"]
    changed, unchanged = torch.ones(2), torch.ones(2)
    watch = VersionWatch([changed, unchanged])
    changed += 1
    assert list(map(id, watch.changed())) == [id(changed)]
    with independent_rows(norm, caveats := Caveats()):
        assert torch.randn(50).unique().numel() == 1
        assert torch.nn.functional.dropout(torch.ones(50)).unique().numel() == 1
    assert caveats.draws_random_numbers
    activation = torch.ones(3, requires_grad=True) + 1
    loss, saved = activation.sin().sum(), weakref.ref(activation.untyped_storage())
    del activation
    assert saved() is not None
    free_graph(loss)
    assert saved() is None


@on_stacks("lightning")
def test_ddp_and_synced_logs_behave_as_the_adapter_expects(stack):
    import inspect

    import torch

    from memguard_callbacks.adapters.torch_shared import obstacles
    from tests.lightning.ddp_cases import Classifier, ddp_job
    from tests.support.ranks import on_ranks

    source = inspect.getsource(torch.nn.parallel.DistributedDataParallel)
    for name in (*obstacles._OPTIONS_THAT_FIX_FORWARD, *obstacles._OPTIONS_THAT_FIX_BACKWARD):
        assert f"self.{name} =" in source or f"self.{name}:" in source, name

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("seen", 1.0, sync_dist=True)
            entry = self.trainer._results["training_step.seen"]
            assert entry.meta.sync.should
            assert entry._update_count == batch_idx + 1
            assert obstacles.ddp_obstacle(self.trainer.model, training=True) is None
            return self.loss(batch)

    job = ddp_job(lambda: Module(fails_in=None), max_epochs=1)
    assert on_ranks(lambda rank: job([]).steps) == [4, 4]
