"""The snapshot that `fit --update` compares the updated model with."""

from typing import Any

from gpu_birch.cli import display
from gpu_birch.coreset.changes import ChangeTable, ModelSnapshot, compare_snapshots
from gpu_birch.estimators.comparison import take_snapshot

# The comparison holds two copies of the coreset, which could exceed the memory that the fit was sized for.
_MAX_MODEL_BYTES, _MAX_MODEL_BYTES_WITH_MEMORY_LIMIT = 1 << 30, 32 << 20


def take_initial_snapshot(model: Any) -> ModelSnapshot | None:
    """Return None if the stored centers are stale, since solving now would change the update's result."""
    solution = model._solution
    if solution is None or not solution.solved_for or solution.solved_for[0] != model.n_samples_seen_:
        return None
    return (
        None
        if solution.subcluster_labels is not None or _exceeds_size_limit(model)
        else take_snapshot(model, solution)
    )


def compare_with_snapshot(snapshot: ModelSnapshot | None, model: Any) -> ChangeTable | None:
    if _exceeds_size_limit(model):
        display.print_notices(
            "the model is too large to compare during an update: run diff on a copy instead"
        )
        return None
    return snapshot and compare_snapshots(snapshot, take_snapshot(model, model._get_solution()))


def _exceeds_size_limit(model: Any) -> bool:
    limit = _MAX_MODEL_BYTES_WITH_MEMORY_LIMIT if getattr(model, "max_memory", None) else _MAX_MODEL_BYTES
    return model.summary()["memory_bytes"] > limit
