"""Compiles the stand-in accelerator against the installed torch. That takes a minute, once."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
_SOURCES = (HERE / "sim.cpp", HERE / "autocast.cpp")


def compiled(name, sources, *flags):
    """Return the path of a shared library, which is built unless it is in the cache."""
    versions = f"{importlib.metadata.version('torch')} {sys.version}".encode()
    digest = hashlib.sha256(b"".join([versions, *map(Path.read_bytes, sources)])).hexdigest()
    library = HERE.parents[1] / ".pytest_cache" / "native" / digest[:16] / f"{name}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test workers ask at the same time.
        if not library.exists():
            _compile(sources, library.with_suffix(".part"), flags)
            library.with_suffix(".part").rename(library)
    return library


def library():
    return compiled("libsim", _SOURCES)


def _compile(sources, output, flags):
    if not shutil.which("g++"):
        reason = "needs g++, to build against torch"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    (torch,) = importlib.util.find_spec("torch").submodule_search_locations
    command = ["g++", "-std=c++20", "-O0", "-fPIC", "-shared", "-w", f"-I{torch}/include"]
    links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, *sources, *links, *flags, "-o", output], check=True)
