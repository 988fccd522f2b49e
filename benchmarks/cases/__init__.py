"""The list of cases. A case's function takes a `Setting`, and returns the rows of its table."""

from dataclasses import dataclass

from tests.support.children import KERAS_STACKS, STACKS


@dataclass(frozen=True)
class Case:
    title: str
    function: str
    stacks: tuple[str, ...] = STACKS
    """Empty if it needs no framework."""
    needs_machine: bool = False
    """Nothing may run beside it."""
    needs_cpu: bool = False


_LOOP = ("loop",)

CASES = {
    "healthy": Case("Healthy run, steps of 10 ms or more", "healthy:ordinary_steps"),
    "heap": Case(
        "The heap's part in that", "healthy:heap_effects", ("torch", "lightning"), needs_cpu=True
    ),
    "tiny": Case("Healthy run, tiny MLP", "healthy:tiny_steps"),
    "per-step": Case(
        "What the guard adds to a step", "per_step:added_to_a_step", (*STACKS, "loop")
    ),
    "varying": Case("Healthy run, batches of varying length", "healthy:varying_lengths"),
    "short": Case("A fit of one step", "healthy:short_fits"),
    "host-limit": Case("Healthy run with `host_limit`", "healthy:under_host_limit", needs_cpu=True),
    "less-memory": Case("torch: steps in less memory", "remedies:in_less_memory", _LOOP),
    "long-row": Case("torch: one long row", "remedies:one_long_row", _LOOP),
    "watched": Case("torch: a watched step that fits", "remedies:watched_steps", _LOOP),
    "giving-up": Case("torch: giving up", "remedies:giving_up", _LOOP),
    "optimizer": Case("torch: state on the host", "optimizer_state:state_on_the_host", _LOOP),
    "too-large": Case("`split_step`: every batch is too large", "splitting:every_batch"),
    "split-peak": Case("`split_step`: peak memory", "splitting:peak_of_every_batch"),
    "one-in-50": Case("`split_step`: one batch in 50 is too large", "peers:one_in_fifty"),
    "recovery": Case("`split_step`: one recovery, in healthy steps", "splitting:one_recovery"),
    "keras-remat": Case(
        "Keras: a recovered step against remat by hand",
        "keras_remedies:against_remat",
        KERAS_STACKS,
    ),
    "keras-backbones": Case(
        "Keras: real backbones in half their memory",
        "keras_backbones:recovered_backbones",
        ("tensorflow", "jax"),
        needs_cpu=True,
    ),
    "keras-largest": Case(
        "Keras: the largest exact batch", "keras_remedies:largest_batch", KERAS_STACKS
    ),
    "at-risk": Case("XLA steps at risk", "protection:steps_at_risk", ("tensorflow", "jax")),
    "saves": Case("Saving 500 MB", "saves:large_saves", needs_machine=True),
    "import": Case("Importing", "imports:import_time", stacks=(), needs_machine=True),
    "many-steps": Case("Many steps", "scale:many_steps"),
    "many-layers": Case("Many layers", "scale:many_layers"),
    "many-folds": Case("Many folds", "scale:many_folds"),
    "many-splits": Case("Many splits by `split_step`", "scale:many_splits"),
    "many-shapes": Case("A new length on every step", "scale:many_shapes"),
}

# These take minutes each, so they run only when they are named.
STUDIES = {
    "folds": "Growth of memory from fold to fold",
    "hugging_face": "transformers' Trainer and a plain loop, beside their batch size finders",
    "leaks": "False alarms and lead time of the leak warning",
    "resume": "Resuming at the end of an epoch of 100,000 batches",
}
