import dataclasses
import json
import os

import pytest

from memguard_callbacks.probes.tpu import ChipHolder
from memguard_callbacks.tpu.diagnose import diagnose_tpu


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Made-up package metadata, found before the real."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(name, version, requires=""):
        folder = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        requirement = f"Requires-Dist: {requires}\n" if requires else ""
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requirement}")

    return install


def problems(code, stack="jax"):
    return [str(p) for p in diagnose_tpu().problems if p.code == code and stack in p.stacks]


def test_other_pci_devices_are_no_tpu(machine, monkeypatch):
    machine.attach("0x10de", "0x0063")
    assert str(diagnose_tpu()) == "TPU: none attached"
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    assert "Change runtime type" in problems("no_tpu")[0]
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert "Settings > Accelerator" in problems("no_tpu")[0]


def test_a_machine_without_sysfs(machine):
    machine.root.rename(machine.root.with_name("gone"))
    assert diagnose_tpu().chips == ()


def test_chips_and_the_processes_that_hold_them(machine):
    machine.attach_chips(4)
    machine.run(10, "/usr/bin/python train.py --token secret", "/dev/null", "/dev/vfio/1")
    machine.run(11, "python -m ipykernel_launcher -f k.json", "/dev/accel0")
    machine.run(12, "qemu", "/dev/vfio/vfio", "/dev/vfio/0", "/tmp/libtpu_lockfile")
    machine.run(os.getpid(), "python us.py", "/dev/vfio/2")
    machine.run(13, "python our_forked_worker.py", "/dev/vfio/2")
    diagnosis = diagnose_tpu()
    assert diagnosis.holders == (
        ChipHolder(10, "python train.py"),
        ChipHolder(11, "python -m ipykernel_launcher"),
    )
    assert str(diagnosis).startswith("TPU: 4 x v5e\n")
    assert "pid 10 ('python train.py')" in str(diagnosis)
    assert json.loads(json.dumps(dataclasses.asdict(diagnosis)))["chips"] == ["v5e"] * 4


@pytest.mark.parametrize(
    ("name", "wrong", "right", "stack"),
    [
        ("JAX_PLATFORMS", "cpu", "tpu,cpu", "jax"),
        ("PJRT_DEVICE", "CPU", "TPU", "torch_xla"),
        ("TPU_LIBRARY_PATH", "missing.so", __file__, "tensorflow"),
        ("TPU_VISIBLE_CHIPS", "0,2", "0,1", "jax"),
        ("TPU_PROCESS_ADDRESSES", "local", "localhost:8476,localhost:8477", "torch_xla"),
    ],
    ids=lambda value: os.path.basename(value),
)
def test_wrong_environment_variables(machine, monkeypatch, name, wrong, right, stack):
    machine.attach_chips(2)
    monkeypatch.setenv(name, right)
    assert problems("environment", stack) == []
    monkeypatch.setenv(name, wrong)
    (problem,) = problems("environment", stack)
    assert f"{name}={wrong!r}" in problem
    assert f"Unset {name}" in problem


@pytest.mark.parametrize(
    ("libtpu", "cause"),
    [("0.0.23", None), ("0.0.23.1", None), ("0.0.230", "asks for libtpu"), ("0.0.17", "0.0.17")],
)
def test_libtpu_against_what_jax_asks_for(machine, install, libtpu, cause):
    machine.attach_chips(1)
    install("jax", "0.7.2", 'libtpu==0.0.23.*; extra == "tpu"')
    install("libtpu", libtpu)
    found = problems("libtpu")
    assert len(found) == bool(cause)
    assert all(cause in problem and "jax[tpu]==0.7.2" in problem for problem in found)


def test_a_tensorflow_for_the_cpu_points_to_jax(machine, install):
    machine.attach_chips(1)
    install("tensorflow-cpu", "2.20.0")
    assert '"KERAS_BACKEND"] = "jax"' in problems("tensorflow_without_tpu", "tensorflow")[0]
