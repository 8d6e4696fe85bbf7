"""Performance parameters. None of them changes a result.

Work is measured in multiply-adds.
"""

# Threads and Ctrl-C
WORK_PER_THREAD = 200_000  # A smaller job finishes before a worker thread can start.
WORKER_SPIN_COUNT = 10_000  # Polls of the job descriptors (a few ms) before an idle worker thread blocks.
VALUES_PER_CALL = 1 << 24  # Bounds the latency of Ctrl-C, which is handled only between kernel calls.
MEMORY_COST = 8  # The work that takes as long as loading one value from main memory.

# Input buffering
BATCH_BYTES = 8 << 20  # A batch of this size stays in the last-level cache between its phases.
MAX_BATCH_ROWS = 32_768  # With more rows, a batch's per-row scalars exceed the cache.
MAX_IN_PLACE_BYTES = 64 << 20  # The maximum batch that is read in place, without a staging buffer.
MAX_RETAINED_CHUNK_BYTES = 64 << 20  # The maximum size of the last chunk that is retained for `labels_`.
# The maximum size in bytes of a summary that is copied for rollback. It limits peak memory.
MAX_ROLLBACK_BYTES = 64 << 20
SINGLE_THREAD_VALUES = 1 << 15  # Staging a chunk of up to this many values is fastest on one thread.
SMALL_CHUNK_ROWS = 1024  # With fewer rows, Python's overhead per call exceeds the kernel time.

# BICO's batches
TRAVERSAL_DISTANCES = 48  # Traversing the tree takes about as long as this many distances per row.
MIN_BATCH_ROWS = 256  # Amortizes the kernel calls of a batch.
WORK_PER_BATCH = 4_000_000  # The minimum work per batch, which enlarges batches with few features.
MIN_PARALLEL_BATCH_WORK = 8_000_000  # A smaller batch is faster on one thread, which skips routing.
BATCH_GROWTH = 3  # Maximum batch size / rows in the tree. A larger batch invalidates most of its own routing.
MAX_SEARCH_ROWS = 32_768  # Each searched row may create a node, so the tree reserves this many extra slots.
SUBTREES_PER_THREAD = 4  # For load balancing between subtrees of unequal size.
# The next batch is routed in advance while the fraction of deferred rows is below this.
OVERLAP_DEFERRED_FRACTION = 0.05
# With larger references, sampled rows are grouped by node before re-encoding.
CACHED_REFERENCE_BYTES = 1 << 20
INITIAL_TREE_BYTES = 256 << 20  # The maximum initial allocation of a tree; avoids repeated reallocation.

# Solver and prediction
CENTER_GROUP_BYTES = 4 << 20  # A group of centers of this size stays in the last-level cache.
TABLE_ENTRIES = 1 << 21  # The maximum number of entries in one distance table.
WORK_FOR_BOUNDS = 2_000_000  # In a smaller pass, maintaining bounds is slower than computing all distances.
SELECTION_COST = 50  # The work that takes as long as scanning one entry of a distance table.

# Device selection
INGEST_DISTANCES = 100  # Ingesting a row takes about as long as this many distances.
SOLVE_DISTANCES = 500, 1500  # Solver distances per point: a base count, plus k up to the second value.
WORK_TO_START_GPU = 3e10  # The work that one CPU thread completes during CUDA initialization.
# The work that one CPU thread completes during the setup of a job on an initialized GPU.
WORK_TO_USE_GPU = 5e8
