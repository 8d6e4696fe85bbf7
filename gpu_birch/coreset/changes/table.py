"""The result of a comparison."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.coreset.tables import import_pandas

STATUSES = ("new", "removed", "grown", "shrunk", "moved", "stable")
NO_LABEL = -1


class ChangeTable(NamedTuple):
    """One entry per current or removed cluster. The field names are the columns of `compare_models`."""

    label: np.ndarray  # NO_LABEL for a removed cluster.
    previous_label: np.ndarray  # NO_LABEL for a new cluster.
    status: np.ndarray
    previous_share: np.ndarray
    share: np.ndarray
    added_share: np.ndarray  # NaN unless the new model is a later snapshot of the old one's stream.
    shift: np.ndarray  # NaN for a new or removed cluster.
    keywords: np.ndarray | None = None

    def add_keywords(
        self, keywords: Mapping[int, str], previous_keywords: Mapping[int, str] | None = None
    ) -> "ChangeTable":
        """Add `keywords`, or `previous_keywords` for a removed cluster. Both are keyed by label."""
        values = [
            (previous_keywords or {}).get(previous_label, "") if label == NO_LABEL else keywords[label]
            for label, previous_label in zip(self.label.tolist(), self.previous_label.tolist(), strict=True)
        ]
        return self._replace(keywords=np.array(values, object))

    def to_columns(self) -> dict[str, list[Any]]:
        """Return JSON values, with None for a missing label or number."""
        return {
            name: [None if _is_missing(value) else value for value in column.tolist()]
            for name, column in self._asdict().items()
            if column is not None
        }

    def to_records(self) -> list[dict[str, Any]]:
        columns = self.to_columns()
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def to_frame(self) -> Any:
        columns = {name: column for name, column in self._asdict().items() if column is not None}
        frame = import_pandas().DataFrame(columns)
        for name in ("label", "previous_label"):
            frame[name] = frame[name].astype("Int64").mask(frame[name] == NO_LABEL)
        return frame

    def format_counts(self) -> str:
        """Count the statuses, as in "1 new, 2 grown, 27 stable (3 with another label)"."""
        counts = Counter(self.status.tolist())
        text = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
        relabeled_count = np.count_nonzero((self.status == "stable") & (self.label != self.previous_label))
        return f"{text} ({relabeled_count:,} with another label)" if relabeled_count else text


def _is_missing(value: Any) -> bool:
    return value == NO_LABEL or (isinstance(value, float) and not math.isfinite(value))
