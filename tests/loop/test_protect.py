"""`guard.protect(model)` is the only line that any torch code needs."""

import copy
import functools
import gc
import io
import os
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memguard_callbacks import MemGuard
from tests.engine.on_a_card import assert_exact_in, refusal_in
from tests.storage.disks import disk_and_tmpdir, fill, mount
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import full_text, kinds, new_guard

on_torch, on_a_card = on_stacks("loop"), on_stacks("sim")


def network(classes=5):
    blocks = ((nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1)) for _ in range(5))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(16, classes))


def script(body, build=network, rows=512):
    """Make a job of `body(model, batches, protect)`, whose result is compared with the weights."""

    def job(guards, on_start):
        torch.manual_seed(0)
        protect = guards[0].protect if guards else lambda model: model
        model = protect(build().to("sim:0", torch.float64))
        batches = [(torch.randn(rows, 16).double(), torch.randint(5, (rows,))) for _ in range(6)]
        on_start()
        seen = body(model, ((x.to("sim"), y.to("sim")) for x, y in batches), protect)
        return seen, [x.cpu() for x in model.state_dict().values()], torch.sim.get_rng_state(0)

    return job


def is_watching():
    return bool(torch._C._len_torch_dispatch_stack())


def with_accumulation_clipping_and_an_adversary(model, batches, protect):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for index, (x, y) in enumerate(batches):
        (loss := F.cross_entropy(model(x), y) / 2).backward()
        weight = model[0].weight
        before = weight.data.clone()
        weight.data.add_(0.1 * weight.grad / weight.grad.norm())
        F.cross_entropy(model(x), y).backward()
        weight.data = before
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), optimizer.zero_grad(), schedule.step()
        losses.append(loss.item())
    return losses


def with_a_loss_larger_than_the_network(model, batches, protect):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, _ in batches:
        scores = model(x) @ model(x + 0.1).T
        F.cross_entropy(scores, torch.arange(len(x), device=x.device)).backward()
        del scores
        optimizer.step(), optimizer.zero_grad()


def with_a_closure(model, batches, protect):
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def closure(x, y):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    return [optimizer.step(functools.partial(closure, *next(batches))).item() for _ in range(2)]


def as_a_gan_with_a_gradient_penalty(model, batches, protect):
    maker = protect(network(16).to("sim", torch.float64))
    critic_sgd, maker_sgd = (torch.optim.SGD(m.parameters(), 0.01) for m in (model, maker))
    for x, _ in batches:
        fake, real = maker(x.flip(0)), x.requires_grad_()
        score = model(real).mean()
        (slope,) = torch.autograd.grad(score, real, create_graph=True)
        (model(fake.detach()).mean() - score + slope.square().sum()).backward()
        critic_sgd.step(), critic_sgd.zero_grad()
        (-model(fake).mean()).backward()
        maker_sgd.step(), maker_sgd.zero_grad()
    return [weight.detach().cpu() for weight in maker.parameters()]


def with_a_teacher_that_is_not_protected(model, batches, protect):
    teacher, optimizer = copy.deepcopy(model).eval(), torch.optim.SGD(model.parameters(), 0.1)
    for x, _ in batches:
        logits = model(x)
        with torch.no_grad():
            target = teacher(x).softmax(1)
        F.cross_entropy(logits, target).backward()
        optimizer.step(), optimizer.zero_grad()


def wrapped_later_for_two_cards(model, batches, protect):
    wrapped, optimizer = nn.DataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches:
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step(), optimizer.zero_grad()


def through_forward(model, batches, protect):
    for x, y in batches:
        F.cross_entropy(model.forward(x), y).backward()
    return model[0].weight.grad.cpu()


@pytest.mark.parametrize(
    "body",
    [
        with_accumulation_clipping_and_an_adversary,
        with_a_loss_larger_than_the_network,
        with_a_closure,
        as_a_gan_with_a_gradient_penalty,
        with_a_teacher_that_is_not_protected,
        wrapped_later_for_two_cards,
        through_forward,
    ],
)
@on_a_card
def test_a_loop_as_people_write_it_is_the_same_in_half_its_memory(stack, body):
    assert_exact_in(0.5, script(body))


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@on_a_card
def test_logits_larger_than_the_card_reach_the_loss_and_outlast_their_block(stack, block):
    def body(model, batches, protect):
        model.eval()
        with block():
            losses = [F.cross_entropy(model(x), y).item() for x, y in batches]
            logits = model(torch.ones(512, 16, dtype=torch.float64, device="sim"))
        best = logits.argmax(1).cpu()
        del logits
        with block():
            return losses, best, model(torch.ones(1, 16).double().to("sim")).cpu()

    assert_exact_in(0.2, script(body, lambda: network(2000)))


@on_a_card
def test_the_hidden_data_may_be_longer_than_the_sample(stack):
    import transformers

    def body(model, batches, protect):
        ids = torch.randint(64, (4, 96)).to("sim")
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
        return [model.eval().generate(ids[:, :n], **options).cpu() for n in (4, 4, 4, 96)]

    def build():
        sizes = {"d_model": 16, "d_ff": 256, "d_kv": 4, "num_layers": 2, "num_heads": 4}
        config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)

    assert_exact_in(0.5, script(body, build))


@on_a_card
def test_layers_that_are_unfrozen_later_are_foreseen(stack):
    def body(model, batches, protect):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for index, (x, y) in enumerate(batches):
            model[:-1].requires_grad_(index > 3)
            F.cross_entropy(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()

    assert_exact_in(0.6, script(body))


@on_a_card
def test_an_optimizers_state_stays_on_the_host_from_one_run_to_the_next(stack):
    from tests.engine.test_optimizers import SHARE, heavy

    def job(guards, on_start):
        torch.manual_seed(0)
        model, x = heavy().to("sim"), torch.randn(8, 6).to("sim")
        optimizer = torch.optim.AdamW(model.parameters())
        on_start()
        for guard in (*guards, new_guard()) if guards else [None] * 2:
            for _ in guard.epochs(3, guard.protect(model)) if guard else range(3):
                model(x).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
        return [x.cpu() for x in model.state_dict().values()]

    assert_exact_in(SHARE, job, tolerance=0)


@pytest.mark.parametrize("where", ["call", "loss"])
@on_a_card
def test_what_cannot_be_helped_is_explained_and_ends_the_run(stack, where):
    def whole(x):
        return torch.linalg.qr(x @ x.T)[0]

    def body(model, batches, protect):
        if where == "call":
            model.register_forward_hook(lambda _, __, output: whole(output))
        with torch.no_grad():
            return whole(model(next(batches)[0])).sum().item()

    reason = refusal_in(0.3, script(body))
    assert "linalg_qr needs its tensors whole" in reason
    assert "split_step" not in reason


@on_a_card
def test_a_failure_within_the_guards_epochs_ends_their_run_unless_it_is_caught(stack):
    guard, model = new_guard(), network().to("sim")
    model.register_forward_hook(lambda _, __, output: torch.linalg.qr(output @ output.T)[0])
    guard.protect(model)
    with torch.sim.limited(MIB):
        for _ in guard.epochs(2, model):
            with pytest.raises(torch.OutOfMemoryError, match="MemGuard"):
                model(torch.ones(1024, 16, device="sim"))
            model(torch.ones(4, 16, device="sim"))
        with pytest.raises(torch.OutOfMemoryError):
            for _ in guard.epochs(2, model):
                model(torch.ones(1024, 16, device="sim"))
    assert [run.status for run in guard.report().runs] == ["finished", "failed"]


def real_job(train, guards):
    """Train on the host, with activations of 32 MiB, and return the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8192), nn.Tanh(), nn.Linear(8192, 2))
    for guard in guards:
        guard.protect(model)
    data = torch.utils.data.DataLoader(torch.randn(2048, 4), 1024)
    train(model, torch.optim.SGD(model.parameters(), 0.01), data, guards)
    return model.state_dict()


def with_accelerate(model, optimizer, data, guards):
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=True)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    for x in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step(), optimizer.zero_grad()


def with_fabric(model, optimizer, data, guards):
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, optimizer)
    for x in fabric.setup_dataloaders(data):
        fabric.backward(model(x).square().mean())
        optimizer.step(), optimizer.zero_grad()


def in_lightning(model, optimizer, data, guards, is_guarded=False):
    import pytorch_lightning as pl

    from tests.support.lightning_jobs import new_trainer

    class Module(pl.LightningModule):
        def training_step(self, x):
            return self.model(x).square().mean()

        def on_train_epoch_end(self):
            with torch.no_grad():
                self.model(data.dataset)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    new_trainer(guards * is_guarded, max_epochs=1, logger=False).fit(module, data)
    assert [len(guard.report().runs) for guard in guards] == [1] * len(guards)


def in_guarded_lightning(*arguments):
    in_lightning(*arguments, is_guarded=True)


def in_the_guards_loop(model, optimizer, data, guards):
    from tests.support.torch_jobs import Unguarded

    with guards[0].loop(model) if guards else Unguarded() as loop:
        for x in data:
            loop.backward(lambda x: model(x).square().mean(), x)
            optimizer.step(), optimizer.zero_grad()


def compiled_later(model, optimizer, data, guards):
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
    for x in data:
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


def compiled_in_place(model, optimizer, data, guards):
    model.compile(backend="aot_eager")
    for x in data:
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize(
    "train",
    [
        with_accelerate,
        with_fabric,
        in_lightning,
        in_guarded_lightning,
        in_the_guards_loop,
        compiled_later,
        pytest.param(compiled_in_place, marks=pytest.mark.exhaustive),
    ],
)
@on_stacks("lightning")
def test_it_holds_whoever_calls_the_model(stack, train):
    from memguard_callbacks.recovery.malloc import tighten_heap

    tighten_heap()
    expected, guard = real_job(train, []), new_guard()
    with limited(stack, headroom=64 * MIB):
        torch.testing.assert_close(real_job(train, [guard]), expected)
    assert kinds(guard)
    assert not is_watching()


@on_torch
def test_a_healthy_loop_is_the_same_bit_for_bit_and_is_watched_only_at_first(stack):
    def train(protect):
        torch.manual_seed(0)
        model, watched = protect(network()), []
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = torch.amp.GradScaler("cpu")
        for rows in (8, 8, 8, 8, 4, 16, 16):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(model(torch.randn(rows, 16)), torch.randint(5, (rows,)))
            watched.append(is_watching())
            scaler.scale(loss).backward()
            assert not is_watching()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return model.state_dict(), watched

    guard = new_guard()
    (expected, _), (found, watched) = train(lambda model: model), train(guard.protect)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert watched == [True, True, False, False, False, True, False]
    assert not kinds(guard)
    assert guard.report().to_dict()["runs"][0]["step"] == 7


@on_torch
def test_the_model_its_pickles_and_its_copies_carry_nothing_of_the_guard(stack):
    class Recurrent(nn.LSTM):
        """Its base has a `__getstate__` of its own."""

    guard, x = new_guard(), torch.randn(4, 16)
    for model in (network().eval(), nn.LSTM(16, 4), Recurrent(16, 4)):
        kind, attributes, keys = type(model), dict(vars(type(model))), list(model.state_dict())
        assert guard.protect(model) is model
        assert (type(model), dict(vars(kind)), list(model.state_dict())) == (kind, attributes, keys)
        if kind is not Recurrent:
            assert b"memguard" not in pickle.dumps(model)
        with torch.no_grad():
            copy.deepcopy(model)(x)
            assert guard.report().runs == []
    scripted = torch.jit.script(model := guard.protect(network().eval()))
    traced = torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
    exported = torch.export.export(model, (x,)).module()
    with torch.no_grad():
        assert all(torch.equal(other(x), model(x)) for other in (scripted, *traced, exported))
    assert not is_watching()


@on_torch
def test_the_guard_does_not_keep_the_model_alive_and_then_takes_its_patches_away(stack):
    def seams():
        torch_names = torch.save, torch.autograd._engine_run_backward, nn.Module.compile
        return *torch_names, torch.optim.Optimizer.load_state_dict, torch.optim.SGD.step

    torch.optim.SGD([torch.ones(1)])  # The first one wraps its class's `step`.
    guard, before = new_guard(), seams()
    model = guard.protect(network())
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.randn(4, 16)).sum().backward()
    optimizer.step()
    references = weakref.ref(model), weakref.ref(model[0].weight)
    gc.disable()
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert seams() == before
    assert [run.status for run in guard.report().runs] == ["finished"]


def fail_in_the_call(model, x):
    model(x[:, :3])


def fail_in_the_loss(model, x):
    logits = model(x)
    try:
        return logits @ logits
    finally:
        KEPT.append(logits)


def fail_between_the_loss_and_backward(model, x):
    loss = model(x).sum()
    raise RuntimeError(loss.item())


def fail_in_backward(model, x):
    logits = model(x)
    logits.register_hook(lambda gradient: gradient @ gradient)
    logits.sum().backward()


def fail_without_gradients(model, x):
    with torch.inference_mode():
        KEPT.append(model(x))
        raise RuntimeError


def fail_and_keep_the_graph(model, x):
    KEPT.append(model(x))
    for _ in range(300):
        x = x + 1
    raise RuntimeError


KEPT = []


@on_torch
def test_code_that_does_not_involve_the_model_is_not_watched_even_after_an_exception(stack):
    for name in filter(lambda name: name.startswith("fail_"), list(globals())):
        model = new_guard().protect(network())
        with pytest.raises(RuntimeError) as caught:
            globals()[name](model, torch.randn(4, 16))
        assert "MemGuard" not in full_text(caught.value)
        del caught
        gc.collect()
        assert not is_watching(), name
        assert sys.getprofile() is None
    with limited(stack), pytest.raises(RuntimeError, match="allocate") as caught:
        torch.ones(1 << 30)
    assert "MemGuard" not in full_text(caught.value)


@on_torch
def test_a_notebooks_cell_ends_the_run_and_leaves_the_next_alone(stack):
    from IPython.core.interactiveshell import InteractiveShell

    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    shell, guard = InteractiveShell.instance(), new_guard()
    shell.user_ns.update(model=guard.protect(network()), x=torch.randn(4, 16))
    for cell in ("logits = model(x)", "loss = model(x).sum(); 1 / 0", "loss.backward()"):
        shell.run_cell(cell)
        assert not is_watching()
    assert [run.status for run in guard.report().runs] == ["finished", "failed"]
    assert shell.user_ns["model"][0].weight.grad is not None


@on_torch
def test_threads_may_share_the_model(stack):
    model, x, outputs = new_guard().protect(network().eval()), torch.randn(4, 16), []

    def serve():
        for _ in range(20):
            with torch.no_grad():
                outputs.append(model(x))
        outputs.append(model(x).detach())

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outputs) == 63
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@on_torch
def test_each_fold_and_its_epochs_are_in_the_journal(stack):
    guard = MemGuard(time_limit="8h30m", resume=True)
    for _ in guard.folds(range(2)):
        model = guard.protect(network())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in guard.epochs(2, model, optimizer):
            for _ in range(3):
                model(torch.randn(4, 16)).sum().backward()
                optimizer.step()
    runs = guard.report().to_dict()["runs"]
    assert [(r["fold"], r["step"], r["status"]) for r in runs] == [
        (fold, 6, "finished") for fold in (1, 2)
    ]
    assert "unguarded" not in {event.kind for event in guard.events}


@pytest.mark.parametrize("spills", [False, True])
@on_torch
def test_a_full_disk_does_not_cost_the_last_checkpoint(stack, spills):
    (disk, _), elsewhere = disk_and_tmpdir(2 * MIB), mount("elsewhere", 8 * MIB)
    guard = new_guard(spill_dir=elsewhere if spills else None)
    model, path = guard.protect(nn.Linear(256, 256)), disk / "best.pt"
    torch.save(model.state_dict(), path)
    fill(disk, leaving=MIB // 8)
    larger = {"model": copy.deepcopy(model.state_dict()), "more": torch.zeros(MIB // 4)}
    torch.save(larger, disk / "last.pt" if spills else path)
    assert torch.load(path).keys() == model.state_dict().keys()
    assert not spills or torch.load(disk / "last.pt").keys() == larger.keys()
    assert ("save_spilled" if spills else "save_skipped") in [event.kind for event in guard.events]
    for other, place in ((torch.zeros(MIB), disk / "other.pt"), (larger, disk / "no" / "folder")):
        with pytest.raises(RuntimeError):
            torch.save(other, place)
    torch.save(larger, io.BytesIO())


def test_anything_but_a_model_is_refused_with_what_to_give():
    with pytest.raises(TypeError, match=r"guard.protect\(pipe.model\).*of type dict"):
        new_guard().protect({})
