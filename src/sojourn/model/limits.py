"""The limits and time-outs on which commands and daemons must agree."""

POLL_SECONDS = 2.0  # the longest that a migrator holds back its answer to a request that waits
START_SECONDS = 15.0
LEAST_MEMORY_BYTES = 16 << 20  # CRIU restores a task from within its limit
MAX_LISTED = 10_000
AFTERLIFE_SECONDS = 30.0  # that an ended task keeps its address
MAX_RANKS_PER_CORE = 4
MAX_BATCH, MAX_JOB_TASKS = 256, 10_000  # tasks of one `run`, and of one job in all its life
SECONDS_PER_TASK = 2.0  # that a start may take longer for each
LEAST_CHECKPOINT_SECONDS = 1.0
MAX_COPIED_BYTES, MAX_COPIED_FILES = 1 << 30, 10_000
LEAST_CPUS, MAX_CPUS, MAX_GPUS = 0.01, 4096, 64
MAX_GLOBS, MAX_GLOB_LENGTH = 64, 128
MAX_TOKEN_SECONDS = 30 * 86400
STAGED_SECONDS = 60.0  # that a staged task waits for the next word of its `run`
