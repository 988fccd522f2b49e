import pytest

from memguard_callbacks.probes.gpu import GpuProbe


def pytest_collection_modifyitems(items):
    if not GpuProbe().read():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
