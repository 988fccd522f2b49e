"""Real DDP ranks, forked from a test's child and joined by gloo on loopback."""

import ctypes
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch

from tests.storage.disks import _unshare, loopback_only
from tests.support.limits import HEADROOM, MIB, host_headroom


def on_ranks(function, world_size=2):
    """Call `function(rank)` in each rank. Returns their results, or else their exit codes."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    Path("store").unlink(missing_ok=True)
    pids = [_start(function, rank, world_size) for rank in range(world_size)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    return [
        code or pickle.loads(Path(f"rank{rank}.pickle").read_bytes())
        for rank, code in enumerate(codes)
    ]


def _start(function, rank, world_size):
    if pid := os.fork():
        return pid
    try:
        _shrink_thread_stacks()
        os.environ["LOCAL_RANK"] = str(rank)
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
        Path(f"rank{rank}.pickle").write_bytes(pickle.dumps(function(rank)))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(70)


def _shrink_thread_stacks():
    """Each process group starts threads, whose stacks of 8 MiB would use up a rank's headroom."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(MIB))
    assert libc.pthread_setattr_default_np(attributes) == 0


def cluster(**ddp_options):
    """The trainer's options within `on_ranks`."""
    from pytorch_lightning.plugins.environments import LightningEnvironment
    from pytorch_lightning.strategies import DDPStrategy

    strategy = DDPStrategy(cluster_environment=LightningEnvironment(), **ddp_options)
    return {"strategy": strategy, "devices": torch.distributed.get_world_size()}


def limited_rank(headroom=HEADROOM):
    """`limits.limited`, for a process that a test's child has started."""
    return host_headroom(headroom)


def enter_private_network():
    """For Lightning's own launchers, whose rendezvous listens on every interface."""
    _unshare()
    loopback_only()
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
