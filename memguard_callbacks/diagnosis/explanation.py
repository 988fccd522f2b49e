"""What `explain` answers: each cause in a sentence, and its remedies, best first."""

import os
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from memguard_callbacks.events import log_errors
from memguard_callbacks.probes.gpu import GpuProbe
from memguard_callbacks.probes.host import HostProbe
from memguard_callbacks.probes.sampling import open_files, shared_memory
from memguard_callbacks.sizes import format_size


class Advice(NamedTuple):
    cause: str
    remedies: tuple[str, ...]


NOT_KNOWN = "This is not a known error about memory, disk space, open files or a TPU."
HEADLINES = {
    "device_memory": "Device memory (GPU or TPU) ran out",
    "host_memory": "Host memory (RAM) ran out",
    "shared_memory": "Shared memory (/dev/shm) ran out",
    "disk": "Disk space ran out",
    "open_files": "File descriptors ran out",
    "tpu": "The TPU can't be reached or used",
}

SPILL_TRAINERS_SAVES = "A trainer's checkpoints go there when needed with MemGuard(spill_dir=...)."
SPILL_OWN_SAVES = "Saves of your own go there when needed with guarded_save(..., spill_dir=...)."
_FREE_THE_DISK = (
    "Delete old checkpoints, and keep only the best (save_best_only=True, save_top_k=1).",
    f"Save to a larger filesystem. {SPILL_TRAINERS_SAVES} {SPILL_OWN_SAVES}",
    "Check TMPDIR and free inodes (df -i) too: saves may be staged in the temporary folder.",
)
_STOP_KEEPING = "Keep numbers and not tensors between steps: loss.item() or .detach()."
_RUN_DOCTOR = "Run `python -m memguard_callbacks doctor` to see the chips and who holds them."

ADVICE = {
    "batch": Advice(
        "The likeliest cause is a batch whose activations don't fit.",
        (
            "Use a smaller batch with gradient accumulation, unless a single row fails too.",
            "Use mixed precision, shorter or smaller inputs, or activation checkpointing.",
            "If earlier steps or folds fitted, look for tensors or models that are still kept.",
        ),
    ),
    "one_tensor": Advice(
        "One tensor is larger than the device can hold, so freeing memory can't help.",
        (
            "Check the shapes at that line for an unintended broadcast or all-pairs product.",
            "Compute it in chunks, or with a smaller batch or shorter inputs.",
        ),
    ),
    "model": Advice(
        "The model's weights or optimizer state don't fit, however few rows a step has.",
        (
            "Free any earlier model first; between folds, use guard.folds(...).",
            "Use a smaller model, 16-bit weights, frozen layers or an optimizer with less state.",
            "Shard the model over several devices, or use a larger one.",
        ),
    ),
    "model_load": Advice(
        "The model doesn't fit on the cards that its loader has found.",
        (
            "Free any earlier model first, or restart the notebook; see that a GPU is attached.",
            "Load it in 16, 8 or 4 bits, or with a shorter context, or use a smaller model.",
        ),
    ),
    "data_set": Advice(
        "It looks as if a whole data set was copied to the device, which no batch size changes.",
        (
            "Keep the data on the host and feed it from a generator, PyDataset or DataLoader.",
            'With tf.data, build the data set under `with tf.device("CPU"):`.',
            "Free the arrays and models of earlier runs that are still on the device.",
        ),
    ),
    "fragmentation": Advice(
        "The cause is fragmentation: enough is free, but not in one piece.",
        (
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before starting.",
            "Pad inputs to a few fixed lengths, or run the longest batch first.",
            "Call torch.cuda.empty_cache() between training and validation.",
        ),
    ),
    "other_process": Advice(
        "Other processes, or another framework in this one, hold much of the card.",
        (
            "Find the other process with nvidia-smi and stop it; it is often an old notebook.",
            "Choose a free card with CUDA_VISIBLE_DEVICES.",
            "Stop TensorFlow and JAX from taking the whole card: TF_FORCE_GPU_ALLOW_GROWTH=true,"
            " XLA_PYTHON_CLIENT_PREALLOCATE=false.",
        ),
    ),
    "gpu_library": Advice(
        "A GPU library failed as it does without room, but also as it does in a faulty install.",
        (
            "See with nvidia-smi whether the card is full, and whether another process holds it.",
            "If this process fills it, use a smaller batch.",
            "Leave the library room: TF_FORCE_GPU_ALLOW_GROWTH=true,"
            " XLA_PYTHON_CLIENT_PREALLOCATE=false or torch.cuda.empty_cache().",
            "If one row fails on an empty card, memory is not the cause: check that the driver,"
            " CUDA and cuDNN match the framework, and that the card supports the dtype.",
        ),
    ),
    "host_allocation": Advice(
        "An allocation in the machine's own memory was refused; a larger GPU would not help.",
        (
            "If it failed within a step, use smaller inputs or a smaller batch.",
            "Load data as it is needed, and use fewer loader workers and less prefetching.",
            _STOP_KEEPING,
        ),
    ),
    "host_array": Advice(
        "One NumPy array did not fit; a larger GPU would not help.",
        (
            "If the array is the data set, load it in parts or map it: np.load(mmap_mode='r').",
            "Use a smaller type, such as float32 or uint8, and convert each batch as it is used.",
            "If the shape is a surprise, look for an unintended broadcast.",
        ),
    ),
    "pinned": Advice(
        "The driver could not pin that much host memory; the card itself is not what is full.",
        (
            "Don't pin: leave out pin_memory=True, or pin smaller buffers.",
            "Use fewer loader workers and less prefetching. WSL allows little pinned memory.",
        ),
    ),
    "mappings": Advice(
        "A shared tensor could not be mapped. If it is small, the process has too many mappings.",
        (
            "Copy any tensor that you keep from a loader with .clone(), or use num_workers=0.",
            "Raise the kernel's limit: sysctl vm.max_map_count.",
            "If the request is large, use fewer loader workers and less prefetching.",
        ),
    ),
    "killed": Advice(
        "A process was killed, as the kernel does at the memory limit; dmesg can confirm it.",
        (
            "Use fewer loader workers, and hold their data in NumPy arrays, not Python lists.",
            _STOP_KEEPING,
            "See whether memory was growing: python -m memguard_callbacks report memguard_logs",
            "Raise the job's or the container's memory limit.",
        ),
    ),
    "shm_full": Advice(
        "Workers and ranks pass tensors through /dev/shm, which is small in a container.",
        (
            "Enlarge it: docker run --shm-size=8g, or an emptyDir with medium: Memory.",
            "Lower num_workers or prefetch_factor; with num_workers=0 a loader needs none.",
            "Delete what dead runs left in /dev/shm.",
        ),
    ),
    "disk_full": Advice("A write failed because its filesystem is full.", _FREE_THE_DISK),
    "write_failed": Advice(
        "A file could not be written to the end, which usually means a full disk.",
        _FREE_THE_DISK,
    ),
    "io_error": Advice(
        "A write failed with an I/O error, as on a full network disk, but also on a faulty one.",
        (
            "Check the free space (df -h) and your quota where the file is written.",
            "If there is room, look in dmesg for a fault of the disk or the mount.",
            _FREE_THE_DISK[1],
        ),
    ),
    "quota": Advice(
        "Your quota is used up, though the filesystem may show free space.",
        (*_FREE_THE_DISK[:2], "See the quota, which may count files too, with `quota -s`."),
    ),
    "descriptors": Advice(
        "The process has as many files, sockets and shared tensors open as it may.",
        (
            "Raise the limit before starting: ulimit -n 65536.",
            "Close files after reading them, and .clone() any tensor you keep from a loader.",
            'Use fewer workers, or torch.multiprocessing.set_sharing_strategy("file_system").',
        ),
    ),
    "tpu_unnamed": Advice(
        "The resolver was given no TPU name and found none.",
        ('On a TPU VM, Kaggle or Colab, pass tpu="local", or call connect_tpu().', _RUN_DOCTOR),
    ),
    "tpu_unsupported": Advice(
        "This TensorFlow was built without TPU support.",
        (
            'Use Keras on JAX: set KERAS_BACKEND="jax" before importing it.',
            "Or install tensorflow-tpu with the libtpu that it names.",
        ),
    ),
    "tpu_busy": Advice(
        "Another process holds the chip, and only one can.",
        ("Stop that process or restart the notebook; use one framework at a time.", _RUN_DOCTOR),
    ),
    "tpu_library": Advice(
        "libtpu is missing or doesn't match the framework. Without a TPU this is harmless.",
        ('Install both together: pip install -U "jax[tpu]" or "torch_xla[tpu]".', _RUN_DOCTOR),
    ),
    "tpu_addresses": Advice(
        "The environment lists the wrong number of TPU workers.",
        ("Unset TPU_PROCESS_ADDRESSES before importing the framework.", _RUN_DOCTOR),
    ),
    "tpu_absent": Advice(
        "The framework found no TPU, or could not start it.",
        ("Check that the machine or the notebook's runtime has a TPU.", _RUN_DOCTOR),
    ),
}


@dataclass(frozen=True)
class Explanation:
    """What `explain` returns. It prints as the error's cause and its remedies.

    Attributes:
        resource: "device_memory", "host_memory", "shared_memory", "disk", "open_files" or "tpu";
            None for an error of another kind.
        requested_bytes: What was asked for, where the error says.
        cause: A short name, such as "batch", "model", "data_set" or "fragmentation".
        certain: False where other faults can produce the same words.
        allocation_failed: The exception itself is an allocation refused in this process, so the
            same work in smaller chunks may succeed. Always False for text.
        evidence: The error's figures that point to the cause. Without a resource, what was found
            in its place.
    """

    resource: str | None = None
    requested_bytes: int | None = None
    cause: str | None = None
    certain: bool = True
    allocation_failed: bool = False
    evidence: str = ""
    live: bool = field(default=False, repr=False)
    idle_bytes: int = field(default=0, repr=False)
    path: str | None = field(default=None, repr=False)

    @property
    def remedies(self) -> tuple[str, ...]:
        """Return what to try, best first."""
        return ADVICE[self.cause].remedies if self.cause else ()

    @property
    def headline(self) -> str:
        """Return one sentence that says what ran out, and on how large a request."""
        headline = HEADLINES[str(self.resource)]
        if not self.certain:
            headline = headline.replace("ran out", "probably ran out")
        if self.requested_bytes is not None:
            headline += f" on a request for {format_size(self.requested_bytes)}"
        return f"{headline}."

    @property
    def summary(self) -> str:
        if not (self.resource and self.cause):
            return self.evidence or NOT_KNOWN
        return f"{self.headline} {ADVICE[self.cause].cause} {self.evidence}".rstrip()

    @cached_property
    def figures(self) -> str | None:
        """Return this machine's figures when first asked, for a live exception; else None."""
        if self.live and self.resource:
            with log_errors("reading the machine's figures"):
                return _present_figures(self.resource, self.path)
        return None

    def to_dict(self) -> dict[str, Any]:
        names = ("resource", "requested_bytes", "cause", "certain", "summary", "figures")
        return {**{name: getattr(self, name) for name in names}, "remedies": list(self.remedies)}

    def __str__(self) -> str:
        lines = [self.summary, *([f"Now: {self.figures}"] if self.figures else [])]
        lines += [f"{number}. {remedy}" for number, remedy in enumerate(self.remedies, 1)]
        return "\n  ".join(lines)


def _present_figures(resource: str, path: str | None) -> str | None:
    """Say in a sentence how much of a resource this machine has now."""
    if resource == "host_memory":
        host = HostProbe().read()
        held = f"this process and its workers hold {format_size(host.used)}"
        free = f"{held}; {_share(host.available, host.limit)} is available"
        if (room := host.figures()["host_available"]) < host.available:
            return f"{free}, but ulimit leaves this process only {format_size(room)}."
        return f"{free}."
    if resource == "device_memory" and (cards := GpuProbe().read()):
        uses = (f"GPU {c.index} has {_share(c.used, c.total)} in use" for c in cards)
        return "; ".join(uses) + "."
    if resource == "shared_memory" and (shm := shared_memory()):
        return f"/dev/shm has {_share(shm.used, shm.limit)} in use."
    if resource == "open_files" and (files := open_files()):
        return f"{files.used} descriptors are open; the limit is {files.limit}."
    if resource == "disk":
        folder = os.path.abspath(path or ".")
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        disk = shutil.disk_usage(folder)
        place = repr(folder) if path else "the working folder"
        return f"the filesystem of {place} has {_share(disk.free, disk.total)} free."
    return None


def _share(part: int, whole: int) -> str:
    return f"{format_size(part)} of {format_size(whole)}"
