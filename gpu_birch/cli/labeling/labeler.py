"""Convert input chunks to output tables."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_birch.cli.labeling.command import PredictCommand
from gpu_birch.host.assignment.hierarchy import compute_ancestors
from gpu_birch.io.chunks.chunk import Chunk, Rows
from gpu_birch.io.chunks.passthrough import PassthroughCaster, append_result_columns
from gpu_birch.io.errors import InputError
from gpu_birch.io.output.grouping import LABEL, ROW, SmallestKeySelector
from gpu_birch.io.output.writers import to_arrow_array

SKIPPED_LABEL = -1


class Labeler:
    """Labels chunks in input order, and counts their rows.

    Attributes
    ----------
    row_selector : SmallestKeySelector or None
        With --per-cluster, selects the final rows from the candidates in the returned tables.
    """

    def __init__(self, command: PredictCommand, model: Any) -> None:
        self.command, self.model = command, model
        self.n_clusters = len(model.cluster_centers_)
        if command.center_count > self.n_clusters:
            raise ValueError(
                f"--top {command.center_count} exceeds the model's {self.n_clusters:,} centers: expected at "
                f"most {self.n_clusters}"
            )
        self._rank_prefixes = ["", *(f"top{rank}_" for rank in range(2, command.center_count + 1))]
        self.row_count = self.blank_line_count = 0
        self.skipped_counts: Counter[str] = Counter()
        self.row_selector = (
            SmallestKeySelector(self.n_clusters, command.per_cluster) if command.per_cluster else None
        )
        self._rng = np.random.default_rng(command.seed)
        self._caster = PassthroughCaster()
        levels = command.levels or []
        # SKIPPED_LABEL indexes the appended entry.
        self._ancestors_by_column = {
            f"{LABEL}_{size}": np.append(ancestors, np.int32(SKIPPED_LABEL))
            for size, ancestors in zip(levels, compute_ancestors(model.build_hierarchy(levels)), strict=True)
        }

    def label_chunks(self, chunks: Iterator[Chunk]) -> Iterator[pa.Table]:
        yield from map(self._label_chunk, chunks)
        if not self.row_count:
            raise InputError("the inputs have no rows, expected at least 1 row to label")
        if self.row_selector and self.row_count == self.skipped_counts.total():
            raise InputError(
                "the inputs have no valid rows: --per-cluster requires at least 1, got 0 of "
                f"{self.row_count:,} rows"
            )

    def _label_chunk(self, chunk: Chunk) -> pa.Table:
        labels, distances, valid_mask = self._assign_rows(chunk)
        row_indices = np.arange(self.row_count, self.row_count + len(chunk))
        result_columns: dict[str, Any] = (
            {ROW: to_arrow_array(row_indices)} if self.command.groups_rows else {}
        )
        for prefix, rank_labels in zip(self._rank_prefixes, labels, strict=True):
            result_columns[prefix + LABEL] = to_arrow_array(rank_labels)
        for name, ancestors in self._ancestors_by_column.items():
            result_columns[name] = to_arrow_array(ancestors[labels[0]])
        if self.command.distance:
            for prefix, values in zip(self._rank_prefixes, distances, strict=True):
                result_columns[f"{prefix}distance"] = (
                    to_arrow_array(values) if valid_mask.all() else pa.array(values, mask=~valid_mask)
                )
        if self.command.outlier_score:
            scores = np.full(len(chunk), np.nan)
            if valid_mask.any():
                scores[valid_mask] = self.model.outlier_score(chunk.block.X[valid_mask])
            result_columns["outlier_score"] = pa.array(scores, mask=~valid_mask)
        table = (
            pa.table(list(result_columns.values()), list(result_columns))
            if chunk.block.passthrough_table is None
            else append_result_columns(self._caster.cast_columns(chunk), result_columns)
        )
        self.row_count += len(chunk)
        self.skipped_counts += chunk.count_skipped_rows(valid_mask)
        self.blank_line_count += chunk.block.ignored_line_count
        if self.row_selector is None:
            return table
        keys = self._rng.random(len(chunk)) if self.command.random else distances[0]
        return table.filter(self.row_selector.add_candidates(labels[0], keys, row_indices))

    def _assign_rows(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return int32 labels and float64 distances (NaN unless needed), [rank, row], and the valid mask."""
        command, model = self.command, self.model

        def assign_valid_rows(rows: Rows) -> tuple[Any, Any]:
            if command.center_count > 1 or command.distance or (command.per_cluster and not command.random):
                return model.nearest(rows.X, n_centers=command.center_count, approximate=command.approximate)
            return model.predict(rows.X, approximate=command.approximate)[:, None], np.nan

        nearest, valid_mask = chunk.apply_to_valid_rows(
            assign_valid_rows, model.metric, command.read_options.skip_invalid
        )
        shape = command.center_count, len(chunk)
        labels, distances = np.full(shape, SKIPPED_LABEL, np.int32), np.full(shape, np.nan)
        if nearest is not None:
            labels.T[valid_mask], distances.T[valid_mask] = nearest
        return labels, distances, valid_mask
