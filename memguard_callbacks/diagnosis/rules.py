"""What the frameworks, their libraries and the kernel say when something runs out."""

from memguard_callbacks.diagnosis.matching import KILLED, OtherReading, Rule

DEVICE, HOST, SHARED = "device_memory", "host_memory", "shared_memory"
DISK, FILES, TPU = "disk", "open_files", "tpu"

_NO_SPACE = "no space left on device"
_CANNOT = r"(failed to|fail to|unable to|could not|couldn't|cannot|can't|error)"
_TOO_LITTLE = r"(insufficient|not enough|n't have enough|not have enough)"
_MEMORY = r"(memory|buffer|bytes|tensor|[\d.][kmg]i?b)"
_ON_A_DEVICE = r"(cuda|gpu|vram|hbm|rocm|metal|opencl|vulkan|video memory|device)"

# Where two rules match the same words, the earlier one has them.
RULES = (
    # Look-alikes.
    Rule(
        None,
        None,
        r"ran out of memory trying to allocate .{0,120}? this is not a failure",
        r"inotify .{0,80}? " + _NO_SPACE,
        r"inotify .{0,80}? too many open files",
        r"status: [2-9], message: could not create a",  # oneDNN's "out of memory" is status 1
        r"no such file or directory: '[^']{0,300}'",
        r"cannot allocate memory in static tls",
        r"permission denied: '[^']{0,300}'",
        r"unable to open shared memory object <[^>]{0,80}> in read-write mode: (no such|permis)",
        r"file write failed .{0,400}? errno = (?!28,|122,|69,)\d+,",
        r"unable to extend file properly, errno = (?!28,|122,|69,)\d+,",
        r"\.tempstate\d+ [;:] (no such file|permission denied|read-only|is a directory)",
    ),
    Rule(
        SHARED,
        "shm_full",
        r"unable to (write to|resize) file </torch_[^>]{0,80}> .{0,30}? " + _NO_SPACE,
        r"unable to allocate shared memory\(shm\) .{0,100}? " + _NO_SPACE,
        r"nccl warn call to posix_fallocate failed : " + _NO_SPACE,
        r"/dev/shm .{0,160}? no space left on device",
        _NO_SPACE + r" (\(28\))? :? ['\"]? /(dev/shm|psm_)",
    ),
    Rule(
        SHARED,
        "shm_full",
        r"error while (creating|attaching to) shared memory segment",
        r"unable to (write to|resize) file </torch_",
        r"unable to allocate shared memory\(shm\)",
        r"failed to extend /dev/shm/",
        r"workers are out of shared memory",
        r"caused by insufficient shared memory",
        r"is killed by signal: bus error",
        certain=False,
    ),
    Rule(
        DISK,
        "quota",
        r"dis[kc] quota exceeded",
        r"storage quota (has been|is)? exceeded",  # Google Drive
    ),
    Rule(
        DISK,
        "disk_full",
        _NO_SPACE,
        r"not enough space on the disk",
        r"not enough (free)? disk space",
        r"not enough free space to write",  # NumPy
        r"error: .{0,40}? (insufficient|ran out of) disk space",
        r"more disk space than is available",  # Kaggle
        r"notebook out of disk",
        r"low on resource: ephemeral-storage",  # Kubernetes
        r"ephemeral local storage usage exceeds",
        r"database or disk is full",
    ),
    Rule(
        DISK,
        "write_failed",
        r"pytorchstreamwriter failed writing file",
        r"inline_container\.cc:\d+\] \. unexpected pos \d",
        r"unable to extend file properly",
        r"\.tempstate\d+ (\[\[|\[op:)",  # TensorFlow's saver, when it gives only the path
        r"resource_? exhausted (error)? : .{0,400}? \.tempstate\d+ (?![\d;:])",
        r"requested and \d+ written",  # NumPy
        r"problem writing element \d+ to file",
        certain=False,
    ),
    Rule(
        DISK,
        "io_error",
        r"write\(\): fd \d+ failed with input/output error",  # torch.save
        certain=False,
    ),
    Rule(FILES, "descriptors", r"too many open files", r"received 0 items of ancdata"),
    Rule(
        FILES,
        "descriptors",
        r"unable to open shared memory object <",
        r"could not duplicate a shared memory file descriptor",
        certain=False,
    ),
    Rule(
        HOST,
        "host_allocation",
        r"defaultcpuallocator: (can't allocate|not enough) memory",
        r"not enough memory: you tried to allocate",
        r"oom when allocating .{0,300}? by allocator (cpu|mklcpu|\w{0,8}host)",
        r"oom when allocating [^/]{0,200} /job:.{0,60}?/device:cpu",
        r"allocator \((cpu|mklcpu|\w{0,8}host\w{0,8})\) ran out of memory",
        r"device:cpu:\d+\}\} (failed to allocate memory|out of memory while trying to allocate)",
        r"out of memory while trying to allocate .{0,30}? with allocator (cpu|mklcpu|\w{0,8}host)",
        r"out of memory allocating \d+ bytes",  # XLA's CPU client
        r"failed to allocate (.{0,50}? of)? (pinned)? host memory",
        r"could not allocate pinned host memory",
        r"failed to alloc(ate)? \d+ bytes on host (: cuda_error_out_of_memory)? (: out of memory)?",
        r"_host_allocation_failed",  # cuDNN
        r"_error_out_of_host_memory",
        r"alloc of size \d+ failed",  # Arrow
        r"failed to allocate \d+ bytes\)? in (function)? '? (cv::)? outofmemoryerror",  # OpenCV
        r"unable to mmap \d+ bytes from file <(?!/torch_)[^>]{0,400}>: cannot allocate memory",
        refused=True,
    ),
    Rule(
        HOST,
        "mappings",
        r"unable to mmap \d+ bytes from file </torch_[^>]{0,80}>: cannot allocate memory",
        certain=False,
    ),
    Rule(
        HOST,
        "host_array",
        r"unable to allocate ([\d.]+ \w{1,5} for an)? array with shape",
        refused=True,
    ),
    Rule(
        HOST,
        "killed",
        r"out of memory: kill(ed)? process \d",
        r"oom[-_]kill (event|:constraint)",
        r"oomkilled (?!\"?:false)",
        r"tried to allocate more memory than is available",  # Kaggle
        r"crashed after using all available ram",  # Colab
        r"killed due to (the node running low on memory|memory pressure)",  # Ray
        r"exceeded (job|step) memory limit",  # Slurm
        r"exceeded memory limit \(\d+ > \d+\)",
        r"task \d+: out of memory",
        r"term_memlimit",  # LSF
        r"job killed: [pv]? mem",  # PBS
        r"low on resource: memory",  # Kubernetes
    ),
    Rule(
        DEVICE,
        "data_set",
        r"_eagerconst: dst tensor is not initialized",
        refused=True,
    ),
    Rule(
        DEVICE,
        "model_load",
        # A loader that finds no GPU at all says the same.
        r"some modules are dispatched on the cpu or the disk",
        r"trying to offload the whole model to the disk",
        r"device_map`? had weights offloaded to the disk",
        r"we need an `?offload_dir`? to dispatch this model",
        r"can't (train|move) a model .{0,80}? (cpu or disk offload|offloaded to cpu or disk)",
        r"no available memory for the cache blocks",  # vLLM
        r"larger than the (available|maximum number of tokens that can be stored in) kv cache",
        certain=False,
    ),
    Rule(DEVICE, "other_process", r"free memory on device .{0,60}? is less than desired gpu"),
    Rule(DEVICE, "one_tensor", r"invalid buffer size: [\d.]+ [gt]i?b", refused=True),  # Apple
    Rule(
        DEVICE,
        None,  # Worked out from the figures and the frames.
        r"outofmemoryerror: (out of memory allocating|allocation on device)",  # CuPy, async CUDA
        r"out of memory\. tried to allocate",
        r"hip (error:)? out of memory",
        r"xpu out of memory",
        r"mps backend out of memory",
        r"\[(cuda|hip)\]: (code: 2, messs?age:)? out of memory",  # Triton
        # On MIG and Jetson, torch fails as it asks NVML for the figures of its own message.
        r"nvml_success == .{0,80}? internal assert failed at .{0,300}? cudacachingallocator",
        r"commandbuffercallbackerroroutofmemory",  # Apple
        r"could not allocate tensor with \d+ bytes\. there is not enough gpu",  # DirectML
        r"allocating \d+ bytes of device memory",
        r"failed to allocate .{0,50}? from device: (cuda|hip)_?error_?out_?of_?memory",
        r"_error_out_of_device_memory",
        r"failed to cuda (calloc|malloc)",
        r"oom when allocating (temporary)? tensor",
        r"failed to allocate memory (\[op:|\[\[)",
        r"dst tensor is not initialized",
        r"sameworkerrecvdone unable to allocate output tensor",
        r"out of memory while trying to allocate",
        r"failed to allocate request for .{0,50}? on device",
        r"ran out of memory (in memory space (hbm|vmem|smem)|on hbm|trying to allocate)",
        r"attempting to (reserve|allocate) [\d.]+ .{0,40}? that was not possible",
        r"resource_exhausted: (out of memory|allocation \(size=\d+\) would exceed memory)",
        r"exceeded hbm capacity",
        refused=True,
    ),
    Rule(
        DEVICE,
        None,
        r"torch\.(cuda\.)?outofmemoryerror",
        # The driver says the same of pinned host memory.
        r"cuda (runtime|driver)? (error|failure)? (\(?2\)?)? :? '? out of memory",
        r"cuda_error_out_of_memory",
        r"cudaerrormemoryallocation",
        r"hiperroroutofmemory",
        r"resourceexhaustederror: .{0,200}? failed to allocate memory",
        certain=False,
        refused=True,
    ),
    Rule(
        DEVICE,
        "gpu_library",
        # torch skips each algorithm that has no room for its workspace.
        r"unable to find a valid cudnn algorithm",
        r"(get|find) was unable to find an engine to execute this computation",
        # These say only in the log that they had no room.
        r"failed to call (do|then)rnn(forward|backward)",
        r"autotuning failed for hlo: .{0,400}? no valid config found",
        # A handle is allocated outside torch's cache. It also fails after a kernel's fault.
        r"_status_(alloc_failed|internal_error_device_allocation_failed)",
        r"cufft_alloc_failed",
        r"_status_(not_initialized|internal_error),? when calling `cu\w{4,8}create\(",
        certain=False,
        refused=True,
    ),
    Rule(
        HOST,
        "host_allocation",
        r"could not create a (primitive|memory) (?!descriptor|for a)",  # oneDNN
        r"cannot allocate memory",
        r"std::bad_alloc",  # Also from an extension that was built for another torch.
        r"memoryerror (?<!outofmemoryerror)",
        r"the paging file is too small",
        certain=False,
        refused=True,
    ),
    Rule(
        HOST,
        "killed",
        KILLED.decode(),
        r"is killed by signal: killed",
        r"signal 9 \(sigkill\)",
        r"terminated with signal sigkill",
        r"died with <signals\.sigkill",
        r"sigkill\(-9\)",
        r"exit _? (code|status) [:=]? (137|-9) (?!\d)",
        r"return _? code [:=]? (137|-9) (?!\d)",
        r"exited with (exit)? (code|status) (137|-9) (?!\d)",
        r"(exited on|killed by|terminated by) signal 9 (?!\d)",
        r"notebook (out of memory|exceeded allowed compute)",  # Kaggle
        certain=False,
    ),
    Rule(TPU, "tpu_unnamed", r"please provide a tpu name"),
    Rule(TPU, "tpu_unsupported", r"registered to support op '(configuredistributedtpu|tpu)"),
    Rule(
        TPU,
        "tpu_busy",
        r"tpu is already in use",
        r"libtpu\.so (is)? already in use",
        r"/dev/(accel|vfio/)\d+ .{0,40}? (device or resource busy|operation not permitted)",
        r"libtpu multi-process lockfile",
    ),
    Rule(
        TPU,
        "tpu_library",
        r"failed to open .{0,200}? libtpu\.so",
        r"libtpu version",
        r"tpu\w{1,80} not available in this library",
    ),
    Rule(TPU, "tpu_addresses", r"slice_builder_worker_addresses specified"),
    Rule(
        TPU,
        "tpu_absent",
        r"no tpu devices were found",
        r"could not connect to a tpu",
        r"the tpu could not be restarted",
        r"no (jellyfish|tpu) devices? found",
        r"unable to initialize backend 'tpu'",
        r"backend 'tpu' failed to initialize",
        r"tpu initialization failed",
        r"failed to (connect to|initialize) (the)? tpu",
        r"could not lookup tpu metadata",
        r"tpus not found in the cluster",
        r"xlaaccelerator`? can not run on your system",
        r"_tpu_init_fn_\d+' is neither a type of a primitive operation",
        certain=False,
    ),
    # The rest is for libraries and wordings that have no rule above.
    Rule(
        DEVICE,
        "gpu_library",
        r"failed to get convolution algorithm",
        r"fail(ed)? to find the dnn implementation",
        r"(failed to|could not) create cu(blas|dnn|solver) \w{0,2} (handle|instance)",
        r"cu(blas|dnn)_status_not_initialized",
        r"blas \w{0,20} launch failed",
        vague=True,
    ),
    Rule(
        DEVICE,
        None,
        rf"{_CANNOT} alloc .{{0,40}}? {_ON_A_DEVICE} .{{0,20}}? {_MEMORY}",
        rf"{_CANNOT} alloc .{{0,40}}? {_MEMORY} .{{0,40}}? {_ON_A_DEVICE}",
        rf"{_ON_A_DEVICE} .{{0,60}}? {_CANNOT} alloc .{{0,30}}? {_MEMORY}",
        rf"{_TOO_LITTLE} (free)? (cuda|gpu|video|device) (memory|ram)",
        rf"{_TOO_LITTLE} (free)? memory (available)? (on|in) (the|your)? {_ON_A_DEVICE}",
        rf"{_ON_A_DEVICE} .{{0,60}}? [:(] out of memory",
        r"(error|exception): .{0,80}? out of (gpu|device|video) memory",
        r"(error|exception): .{0,80}? gpu (is|ran)? out of memory",
        rf"{_TOO_LITTLE} (free)? vram",
        r"memory not available to allocate buffer",  # MIOpen
        r"cudamalloc\w{0,12} (\(\))? failed",
        vague=True,
    ),
    Rule(
        HOST,
        "host_allocation",
        rf"{_CANNOT} alloc \w{{0,5}} (memory for|\w{{0,12}} of size)? [\d.]+ (bytes|[kmgt]i?b)",
        rf"{_TOO_LITTLE} (free)? (cpu|host|system|physical|main) memory",
        r"memory allocation of \d+ bytes failed",  # Rust
        r"error: bad allocation",
        r"(c|llvm) error: out of memory",  # pandas's parser, XLA's compiler
        r"shared file mapping: .{0,80}? error code: <1455>",  # Windows's commit limit
        vague=True,
    ),
)

TIME_LIMIT = Rule(
    None,
    "killed",
    r"exceeded the max allowed execution duration",  # Kaggle
    r"was canceled after [\d.]+s \(timeout exceeded\)",
    r"cancelled at .{0,30}? due to time limit",  # Slurm
    r"job killed: walltime",  # PBS
    r"term_runlimit",  # LSF
    r"active (on the node)? longer than (the)? specified deadline",  # Kubernetes
)

_DRIVER = r"^(cuda|hip) .{0,30}? (out_? of_? memory|memoryallocation)"
_GPU_LIBRARY = r"_status_|cufft|cudnn|cublas|blas|dnn|rnn|an engine|convolution algorithm"
_OTHER_ERRNO = (
    r"(permission denied|operation not (permitted|supported)|read-only file system|file too large"
    r"|no such file or directory|interrupted system call|invalid argument|file exists"
    r"|transport endpoint is not connected|stale file handle)"
)
_ANYWHERE_BEFORE = 1 << 20

# A line nearby, or the failing call, gives the real cause. The first that applies counts.
OTHER_READINGS = (
    OtherReading(
        _GPU_LIBRARY,
        Rule(
            None,
            None,
            r"thread: \[[\d,]{5,20}\] assertion",
            r"device-side assert triggered",
            r"illegal (memory access|instruction) was encountered",
            r"cuda_error_(illegal_address|launch_failed|assert)",
        ),
        _ANYWHERE_BEFORE,
        evidence="A GPU kernel failed first, often on an index or a label out of range, and the"
        " later error only follows from that. Run the batch on the CPU to see the real error.",
    ),
    OtherReading(
        _GPU_LIBRARY,
        Rule(
            None,
            None,
            r"loaded runtime cudnn library: .{0,20}? but source was compiled with",
            r"could not load (dynamic)? library '? libcu(dnn|blas)",
            r"memory usage: \d{10,} bytes free",
            r"(driver version is insufficient|possibly insufficient driver version)",
            r"no kernel image is available",
            r"is not compatible with the current pytorch installation",
        ),
        _ANYWHERE_BEFORE,
        evidence="The log shows a fault of the installation, and no lack of memory. Check that the"
        " card, its driver, CUDA and cuDNN match the framework.",
    ),
    OtherReading(
        _DRIVER,
        Rule(
            HOST,
            "pinned",
            r"in pin memory thread",
            r"(cuda|hip|cumem)(hostalloc|mallochost|hostregister|allochost)",
            r"cachinghostallocator",
            r"(allocate|allocating) pinned",
        ),
        call=r"pin_memory(\(|=True|_loop|\b\s*$)|(?i:host_?(alloc|register)|alloc_?(host|pinned))",
    ),
    OtherReading(
        _DRIVER,
        Rule(DEVICE, "other_process", r"cudevice primaryctx retain", certain=False, refused=True),
        call=r"\b(_cuda_init|_cuda_setDevice|cudaMemGetInfo)\(",
        evidence="It failed before this process had taken any of it.",
    ),
    OtherReading(
        r"shared memory (segment|\(shm\))|</torch_$",
        Rule(None, None, r"(failed|error|>) :? " + _OTHER_ERRNO),
        within=400,
        evidence="/dev/shm could not be used, but not for lack of room: the log gives the reason.",
    ),
    OtherReading(
        r"streamwriter|unexpected pos|written$|problem writing",
        Rule(None, None, r"errno \d+\] " + _OTHER_ERRNO),
        evidence="A file could not be written, but not for lack of room: the log gives the reason.",
    ),
    OtherReading(
        f"^({_NO_SPACE}|too many open files)",
        Rule(None, None),
        call=r"(?i)inotify",
        evidence="The limit on watched files is reached. Raise it with sysctl fs.inotify.",
    ),
    OtherReading(
        f"^{_NO_SPACE}",
        Rule(SHARED, "shm_full"),
        call=r"\b(SemLock|SharedMemory|shm_open|_new_shared|_share_(fd|filename)_cpu_)\b",
    ),
    OtherReading(
        r"killed by signal 9|sigkill|signal 9|(code|status) [:=]? (137|-9)",
        Rule(
            None,
            None,
            r"cancelled at .{0,30}? due to (preemption|node failure)",  # Slurm
            r"failed liveness probe",  # Kubernetes
        ),
        within=20_000,
        evidence="It was killed by its scheduler, for a reason that the log gives.",
    ),
)

# Too loose for any text, but enough for an error that is known to come from a TPU's start.
TPU_START_FAULTS = (
    Rule(
        TPU,
        "tpu_unsupported",
        r"no opkernel .{0,200}? configuredistributedtpu",
        r"not registered '\w{1,80}tpu'",
    ),
    Rule(TPU, "tpu_busy", r"already in use", r"resource busy", r"libtpu .{0,20}? lockfile"),
    Rule(TPU, "tpu_addresses", r"expected \d+ worker addresses"),
    Rule(
        TPU,
        "tpu_library",
        r"pjrt .{0,120}? (version|size)",
        r"libtpu .{0,120}? (version|too old)",
        r"undefined symbol",
    ),
)
