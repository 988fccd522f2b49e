"""What stands between this process and a TPU, found without touching one."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from memguard_callbacks.probes.tpu import ChipHolder, attached_chips, chip_holders

STACKS = ("tensorflow", "jax", "torch_xla")

_PACKAGES = (
    "libtpu",
    "libtpu-nightly",
    "jax",
    "torch-xla",
    "tensorflow",
    "tensorflow-cpu",
    "tensorflow-tpu",
)
_NAME_VARIABLES = ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "TPU_NAME")
_VARIABLES = (
    *_NAME_VARIABLES,
    "JAX_PLATFORMS",
    "PJRT_DEVICE",
    "TPU_ACCELERATOR_TYPE",
    "TPU_LIBRARY_PATH",
    "TPU_PROCESS_ADDRESSES",
    "TPU_VISIBLE_CHIPS",
)


@dataclass(frozen=True)
class Problem:
    code: str
    cause: str
    fix: str
    stacks: tuple[str, ...] = STACKS
    """Which of "tensorflow", "jax" and "torch_xla" it concerns."""

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class TpuDiagnosis:
    """What `diagnose_tpu` has found: `str` for people, and `dataclasses.asdict` for JSON."""

    chips: tuple[str, ...]
    """The generation of each attached chip, such as "v5e"."""
    name: str | None
    """The TPU that the environment names for TensorFlow, perhaps on another machine."""
    holders: tuple[ChipHolder, ...]
    packages: dict[str, str]
    environment: dict[str, str]
    problems: tuple[Problem, ...]
    """What may keep a framework from the TPU, likeliest first."""

    def __str__(self) -> str:
        if not self.chips and not self.name:
            return "TPU: none attached"
        chips = ", ".join(f"{count} x {kind}" for kind, count in Counter(self.chips).items())
        lines = [f"TPU: {chips or f'none attached; the environment names {self.name!r}'}"]
        if self.packages:
            lines.append("  packages: " + ", ".join(map(" ".join, self.packages.items())))
        if self.environment:
            settings = (f"{name}={value!r}" for name, value in self.environment.items())
            lines.append("  environment: " + ", ".join(settings))
        return "\n".join([*lines, *(f"  problem: {problem}" for problem in self.problems)])


def diagnose_tpu() -> TpuDiagnosis:
    """Read sysfs, proc, the environment and package versions. Imports and initialises nothing."""
    chips, holders = tuple(attached_chips()), tuple(chip_holders())
    packages = installed_versions(_PACKAGES)
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    name = next(filter(None, map(environment.get, _NAME_VARIABLES)), None)
    if chips:
        problems = [
            *([_held_by(holders)] if holders else []),
            *_environment_problems(environment, len(chips)),
            *_package_problems(packages, environment),
        ]
    else:
        problems = [_no_tpu()]
    return TpuDiagnosis(chips, name, holders, packages, environment, tuple(problems))


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the version of each of these packages that is installed."""
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            if version := metadata.version(package):
                versions[package] = version
    return versions


def _no_tpu() -> Problem:
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:  # Kaggle sets Colab's variable too.
        fix = "Choose a TPU under Settings > Accelerator, and start the session again."
    elif "COLAB_RELEASE_TAG" in os.environ:
        fix = "Choose a TPU under Runtime > Change runtime type."
    else:
        fix = "Run on a TPU VM; a container on one needs --privileged."
    return Problem("no_tpu", "No TPU is attached to this machine.", fix)


def _held_by(holders: tuple[ChipHolder, ...]) -> Problem:
    who = ", ".join(f"pid {holder.pid} ({holder.command!r})" for holder in holders)
    pids = " ".join(str(holder.pid) for holder in holders)
    return Problem(
        "in_use",
        f"Another process holds the TPU: {who}.",
        f"A chip serves one process at a time: let it finish, or stop it with `kill {pids}`.",
    )


def tensorflow_without_tpu() -> Problem:
    return Problem(
        "tensorflow_without_tpu",
        "This TensorFlow was built without TPU support, as the one in Kaggle's TPU image is.",
        'Use Keras on JAX: set os.environ["KERAS_BACKEND"] = "jax" before importing Keras. '
        "Or install tensorflow-tpu in its place.",
        ("tensorflow",),
    )


def _environment_problems(environment: dict[str, str], chips: int) -> Iterator[Problem]:
    def wrong(name: str, effect: str, stacks: tuple[str, ...] = STACKS) -> Problem:
        fix = f"Unset {name} before the framework is imported."
        return Problem("environment", f"{name}={environment[name]!r} {effect}.", fix, stacks)

    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu").lower().split(","):
        yield wrong("JAX_PLATFORMS", "keeps JAX from the TPU", ("jax",))
    if environment.get("PJRT_DEVICE", "TPU") != "TPU":
        yield wrong("PJRT_DEVICE", "keeps torch_xla from the TPU", ("torch_xla",))
    if "TPU_LIBRARY_PATH" in environment and not os.path.isfile(environment["TPU_LIBRARY_PATH"]):
        yield wrong("TPU_LIBRARY_PATH", "names no file")
    visible = re.findall(r"\d+", environment.get("TPU_VISIBLE_CHIPS", ""))
    if any(int(chip) >= chips for chip in visible):
        yield wrong("TPU_VISIBLE_CHIPS", f"names a chip beyond the last, {chips - 1}")
    if chips > 1 and environment.get("TPU_PROCESS_ADDRESSES") == "local":
        effect = "gives one address, where torch_xla starts a process for each chip"
        yield wrong("TPU_PROCESS_ADDRESSES", effect, ("torch_xla",))


def _package_problems(packages: dict[str, str], environment: dict[str, str]) -> Iterator[Problem]:
    if "tensorflow-cpu" in packages and "tensorflow-tpu" not in packages:
        yield tensorflow_without_tpu()
    if "TPU_LIBRARY_PATH" in environment:  # The library in use is then not the package's.
        return
    libtpu = packages.get("libtpu")
    for package, stack in (("jax", "jax"), ("torch-xla", "torch_xla")):
        if package not in packages or "libtpu-nightly" in packages:
            continue
        fix = f'Run `pip install "{package}[tpu]=={packages[package]}"`, then restart Python.'
        wanted = _libtpu_wanted_by(package)
        if libtpu is None:
            cause = f"libtpu, through which {package} reaches a TPU, is not installed."
            yield Problem("libtpu", cause, fix, (stack,))
        elif wanted and not wanted.contains(libtpu, prereleases=True):
            asked = str(wanted).removeprefix("==")
            cause = f"{package} {packages[package]} asks for libtpu {asked}; this is {libtpu}."
            yield Problem("libtpu", cause, fix, (stack,))


def _libtpu_wanted_by(package: str) -> SpecifierSet | None:
    lines = (line for line in metadata.requires(package) or () if line.startswith("libtpu"))
    return next((r.specifier for r in map(Requirement, lines) if r.name == "libtpu"), None)
