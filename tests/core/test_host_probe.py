"""Against made-up proc and cgroup trees, since tests write to no real cgroup."""

import psutil
import pytest

from memguard_callbacks.probes.host import (
    Cgroup,
    CgroupMemory,
    HostProbe,
    limit_and_available,
    own_memory,
    read_table,
)

V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,relatime shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
V1_STAT = "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n"


def machine(root, groups, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}".rstrip("\n") + "\n")
    return Cgroup(root)


def test_v2_takes_the_tightest_ancestor_and_leaves_out_reclaimable_pages(tmp_path):
    files = {
        "pod/job/memory.max": "max",
        "pod/memory.max": 5000,
        "pod/memory.current": 1000,
        "pod/memory.stat": "shmem 50\nactive_file 100\ninactive_file 200",
        "memory.max": 9000,
    }
    cgroup = machine(tmp_path, "0::/pod/job", V2_MOUNT, files)
    assert cgroup.read() == CgroupMemory(limit=5000, used=700)
    host = HostProbe(cgroup).read()
    assert (host.limit, host.available) == (5000, 4300)


@pytest.mark.parametrize(
    ("pod_used", "pod_stat", "room"),
    [(15_900, "", 100), (15_900, "active_file 400", 500), (3000, "", 10_000), (16_100, "", 0)],
)
def test_the_room_is_the_least_under_any_ancestor(tmp_path, pod_used, pod_stat, room):
    files = {
        "pod/memory.max": 16_000,
        "pod/memory.current": pod_used,
        "pod/memory.stat": pod_stat,
        "pod/job/memory.max": 12_000,
        "pod/job/memory.current": 2000,
    }
    assert limit_and_available(machine(tmp_path, "0::/pod/job", V2_MOUNT, files)) == (12_000, room)


def test_reclaimable_slab_is_free(tmp_path):
    stat = "anon 4900\ninactive_file 200\nslab_reclaimable 2800\nslab_unreclaimable 100\nslab 2900"
    files = {"memory.max": 8000, "memory.current": 8000, "memory.stat": stat}
    assert limit_and_available(machine(tmp_path, "0::/", V2_MOUNT, files)) == (8000, 3000)


@pytest.mark.parametrize(
    ("mounted", "folder"), [("/", "memory/docker/1/"), ("/docker/1", "memory/")]
)
def test_v1_wins_on_a_hybrid_machine_inside_or_outside_a_container(tmp_path, mounted, folder):
    files = {
        f"{folder}memory.limit_in_bytes": 4000,
        f"{folder}memory.usage_in_bytes": 1000,
        f"{folder}memory.stat": V1_STAT,
    }
    mounts = f"{V2_MOUNT}\n{V1_MOUNT.format(mounted)}"
    cgroup = machine(tmp_path, "4:memory:/docker/1\n0::/", mounts, files)
    assert cgroup.read() == CgroupMemory(limit=4000, used=700)


def test_without_a_limit_the_machine_is_the_limit(tmp_path):
    files = {"memory/memory.limit_in_bytes": 9223372036854771712}
    unlimited = machine(tmp_path, "4:memory:/", V1_MOUNT.format("/"), files)
    for cgroup in (unlimited, Cgroup(tmp_path / "nothing")):
        assert cgroup.read() is None
        assert HostProbe(cgroup).read().limit == psutil.virtual_memory().total


def test_the_quick_readers_agree_with_psutil(tmp_path):
    limit, room = limit_and_available(Cgroup(tmp_path / "nothing"))
    machine, own, expected = psutil.virtual_memory(), own_memory(), psutil.Process().memory_info()
    assert limit == machine.total
    assert room == pytest.approx(machine.available, abs=machine.total / 10)  # Others run too.
    assert (own.resident, own.virtual) == pytest.approx((expected.rss, expected.vms), abs=16 << 20)
    assert 0 < own.held < own.resident


def test_a_kernels_table_is_read_by_whole_names(tmp_path):
    (tmp_path / "table").write_text("00-ff ---p 0\nRss:   1 kB\ninactive_file 2\nactive_file 3")
    assert read_table(f"{tmp_path}/table") == {b"Rss": 1, b"inactive_file": 2, b"active_file": 3}
    assert read_table(f"{tmp_path}/absent") == {}
