"""A weighted sample of the stream's rows, each with its CF. It shows how CFs overlap cluster boundaries.

A row's key is a uniform random number, hashed from the seed and the row's index in the stream, divided by its
weight. The sample consists of the rows with the smallest keys (Duffield, Lund, Thorup: "Priority sampling for
estimation of arbitrary subset sums", 2007), so it is independent of chunk boundaries.

Rows are stored in 16 bits, as offsets from their CF's reference, and encoded again after each rebuild.
"""

import copy
import math
from typing import Any, NamedTuple

import numpy as np

from gpu_birch.host import tuning
from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.grouping.lists import order_by_group
from gpu_birch.host.backends.matrices import make_row_indices
from gpu_birch.host.backends.records import Batch, IndexedRows, Matrix
from gpu_birch.host.backends.validation import compute_value_limit
from gpu_birch.host.bico.tree import Tree
from gpu_birch.host.runtime.interrupts import split_row_range
from gpu_birch.host.summary import SampledRows, State, get_validated_array
from gpu_birch.kernels.codes import CODE_BITS
from gpu_birch.kernels.cpu.sample import select_rows_by_key


def compute_sample_capacity(size: int, n_columns: int) -> int:
    """Return `size` plus slack that makes evictions rare: `size` / 8 rows, or more up to 4 MiB."""
    return size + max(-(-size // 8), min(size, (2 << 20) // n_columns))


class Entries(NamedTuple):
    """One entry per sampled row, in stream order."""

    indices: np.ndarray  # uint32, into the code matrix
    keys: np.ndarray
    weights: np.ndarray
    nodes: np.ndarray

    def apply_mask(self, mask: np.ndarray) -> "Entries":
        selected = np.flatnonzero(mask)
        return Entries(*(array.take(selected) for array in self))


class Sample:
    def __init__(self, backend: Backend, n_columns: int, size: int, seed: int) -> None:
        self._backend, self._size = backend, size
        self._max_capacity = compute_sample_capacity(size, n_columns)
        self._salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
        self.codes: Matrix = backend.allocate_matrix(0, n_columns + 1, np.int16)  # See kernels/codes.py.
        self._free_indices = make_row_indices(0)
        self._entry_batches = [Entries(make_row_indices(0), np.empty(0), np.empty(0), make_row_indices(0))]
        self.key_bound = math.inf if size else 0.0  # The sample contains every row with a smaller key.

    def __len__(self) -> int:
        return min(len(self.codes) - len(self._free_indices), self._size)

    def reserve_rows(self, n_rows: int) -> None:
        """Allocate memory for `n_rows` more rows, so that a MemoryError precedes any modification."""
        capacity, max_capacity = len(self.codes), self._max_capacity
        if n_rows > len(self._free_indices) and capacity < max_capacity:
            requested = 16 * (capacity + n_rows)
            new_capacity = max_capacity if 2 * requested > max_capacity else requested
            codes = self._copy_codes(new_capacity)
            free_indices = np.concatenate([self._free_indices, make_row_indices(new_capacity)[capacity:]])
            self.codes, self._free_indices = codes, free_indices

    def _copy_codes(self, capacity: int) -> Matrix:
        codes = self._backend.allocate_matrix(capacity, self.codes.shape[1], np.int16)
        if len(indices := self._concatenate_entries().indices):
            codes[: int(indices.max()) + 1] = self.codes[: int(indices.max()) + 1]
        return codes

    def add_batch(self, batch: Batch, nodes: np.ndarray, references: Matrix, n_rows_before: int) -> None:
        """Sample from the first `len(nodes)` rows of `batch`, which were inserted into `nodes`."""
        rows, keys = np.empty(len(nodes), np.uint32), np.empty(len(nodes))
        weights, first_row = batch.weights[: len(nodes)], np.uint64(n_rows_before)
        if count := select_rows_by_key((self._salt, first_row), weights, self.key_bound, rows, keys):
            rows = rows[:count]
            rows, entries = self._add_entries(Entries(rows, keys[:count].copy(), weights[rows], nodes[rows]))
            source, codes = IndexedRows(batch.points, rows), IndexedRows(self.codes, entries.indices)
            self._backend.tree.encode_rows(
                source, IndexedRows(references, entries.nodes), codes, adds_codes=False
            )

    def _add_entries(self, entries: Entries) -> tuple[np.ndarray, Entries]:
        """Add the `entries` whose keys are below `key_bound`. The caller writes their codes.

        Return their original indices, and the added entries with their indices into the code matrix.
        """
        if len(entries.keys) > len(self._free_indices):
            self.evict_excess_rows(entries.keys)
            entries = entries.apply_mask(entries.keys < self.key_bound)
        count = len(entries.keys)
        indices, self._free_indices = self._free_indices[:count], self._free_indices[count:]
        self._entry_batches = [*self._entry_batches, entries._replace(indices=indices)]
        return entries.indices, self._entry_batches[-1]

    def _concatenate_entries(self) -> Entries:
        batches = self._entry_batches
        return batches[0] if len(batches) == 1 else Entries(*map(np.concatenate, zip(*batches, strict=True)))

    def evict_excess_rows(self, *incoming_keys: np.ndarray) -> Entries:
        """Lower the bound until `size` keys, including `incoming_keys`, are below it. Return the entries."""
        entries = self._concatenate_entries()
        keys = np.concatenate([entries.keys, *incoming_keys])
        if len(keys) > self._size:
            self.key_bound = min(float(np.partition(keys, self._size)[self._size]), self.key_bound)
        return self._retain_entries(entries, entries.keys < self.key_bound)

    def _retain_entries(self, entries: Entries, mask: np.ndarray) -> Entries:
        if not mask.all():
            self._free_indices = np.concatenate([self._free_indices, entries.indices[~mask]])
            entries = entries.apply_mask(mask)
        self._entry_batches = [entries]
        return entries

    def remap_nodes(self, new_nodes: np.ndarray) -> None:
        """Replace each entry's node i by `new_nodes[i]`."""
        entries = self._concatenate_entries()
        nodes = new_nodes.astype(np.uint32, copy=False).take(entries.nodes)
        self._entry_batches = [entries._replace(nodes=nodes)]

    def change_references(self, old: IndexedRows, new: IndexedRows) -> None:
        """Re-encode the entries of each node i from reference i of `old` to reference i of `new`."""
        entries = self._concatenate_entries()
        nodes, indices = entries.nodes, entries.indices
        if len(old.rows) * old.matrix[:1].nbytes > tuning.CACHED_REFERENCE_BYTES:
            order = order_by_group(nodes, len(old.rows))
            nodes, indices = nodes.take(order), indices.take(order)
        old_references, new_references = (each._replace(rows=each.rows.take(nodes)) for each in (old, new))
        codes = IndexedRows(self.codes, indices)
        self._backend.tree.encode_rows(old_references, new_references, codes, adds_codes=True)
        self.remap_nodes(new.rows)

    def scale_weights(self, factor: float, node_mask: np.ndarray) -> None:
        """Multiply all weights by `factor`, and remove the rows whose node is false in `node_mask` [slot]."""
        entries = self.evict_excess_rows()
        self.key_bound /= factor
        with np.errstate(over="ignore"):
            entries = entries._replace(keys=entries.keys / factor, weights=entries.weights * factor)
        self._retain_entries(entries, node_mask[entries.nodes] & (entries.keys < self.key_bound))

    def merge(self, other: "Sample", node_offset: int, rng: np.random.Generator) -> None:
        """Add the rows of `other`, with `node_offset` added to their nodes."""
        entries = other.evict_excess_rows()
        # Shards with the same seed have identical keys, so redraw them, uniformly below the bound.
        keys = (1 - rng.random(len(entries.keys))) * np.minimum(1 / entries.weights, other.key_bound)
        self.reserve_rows(len(keys))
        self.key_bound = min(self.key_bound, other.key_bound or math.inf)
        self.evict_excess_rows(keys)
        entries = entries._replace(keys=keys, nodes=entries.nodes + np.uint32(node_offset))
        rows, entries = self._add_entries(entries.apply_mask(keys < self.key_bound))
        self._backend.copy_rows(IndexedRows(other.codes, rows), IndexedRows(self.codes, entries.indices))

    def copy(self) -> "Sample":
        duplicate = copy.copy(self)
        duplicate.codes = self._copy_codes(len(self.codes))
        return duplicate

    def decode_rows(self, tree: Tree, positions: np.ndarray, n_features: int) -> SampledRows:
        """Return the rows on the host, with `positions[node]` as their CF and undecayed weights."""
        entries = self.evict_excess_rows()
        rows = np.empty((len(entries.keys), n_features), tree.dtype)
        for span in split_row_range(len(rows), tree.n_columns):
            codes = self._backend.to_host(self.codes, entries.indices[span])
            np.multiply(codes[:, :n_features], np.ldexp(tree.dtype.type(1), codes[:, -1:]), out=rows[span])
            rows[span] += tree.host_references[entries.nodes[span], :n_features]
        probabilities, ids = np.minimum(entries.weights * self.key_bound, 1), entries.keys * entries.weights
        return SampledRows(rows, positions[entries.nodes], entries.weights.copy(), probabilities, ids)

    def export_state(self, stored_ids: np.ndarray, n_features: int) -> State:
        entries = self.evict_excess_rows()
        codes = self._backend.to_host(self.codes, entries.indices)
        return {"sample_bound": self.key_bound if self.key_bound < math.inf else None}, {
            "sample_codes": codes[:, :n_features],
            "sample_exponents": codes[:, -1].copy(),
            "sample_keys": entries.keys.copy(),
            "sample_weights": entries.weights.copy(),
            "sample_nodes": stored_ids[entries.nodes],
        }

    def import_state(
        self, values: dict[str, Any], arrays: dict[str, np.ndarray], n_features: int, tree: Tree
    ) -> None:
        """Validate a stored state and load it into this empty sample. `tree` holds its CFs."""
        size, cf_slots = len(arrays["sample_keys"]), range(tree.n_routers + 1, tree.n_slots)
        codes = get_validated_array(arrays, "sample_codes", "i", size, n_features)
        exponents = get_validated_array(arrays, "sample_exponents", "i", size)
        keys, weights = (
            get_validated_array(arrays, name, "f", size) for name in ("sample_keys", "sample_weights")
        )
        nodes = get_validated_array(arrays, "sample_nodes", "u", size)
        if codes.itemsize != 2:
            raise ValueError(f"sample_codes must have dtype int16, got {codes.dtype}")
        if size > self._size:
            raise ValueError(f"the sample has {size:,} rows, expected at most sample_size={self._size:,}")
        if self._size:
            self.key_bound = float(values["sample_bound"] or math.inf)
        if not self.key_bound >= 0:
            raise ValueError(f"sample_bound must be >= 0, got {self.key_bound}")
        # An offset is at most twice the largest value, plus rounding.
        max_exponent = math.frexp(4 * float(compute_value_limit(tree.dtype, n_features)))[1] - CODE_BITS
        min_exponent = np.finfo(tree.dtype).minexp
        for name, is_valid, expected in (
            (
                "sample_exponents",
                (exponents >= min_exponent) & (exponents <= max_exponent),
                f"in [{min_exponent}, {max_exponent}]",
            ),
            ("sample_weights", weights > 0, "> 0"),
            ("sample_keys", keys < self.key_bound, f"below sample_bound={self.key_bound}"),
            ("sample_nodes", (nodes >= cf_slots.start) & (nodes < cf_slots.stop), f"a CF in {cf_slots}"),
        ):
            if not is_valid.all():
                index = is_valid.argmin()
                raise ValueError(f"{name}[{index}] must be {expected}, got {arrays[name][index]}")
        self.reserve_rows(size)
        self._add_entries(
            Entries(
                make_row_indices(size), keys.astype(float), weights.astype(float), nodes.astype(np.uint32)
            )
        )
        for span in split_row_range(size, tree.n_columns):
            self.codes[span, :-1] = self._backend.to_device(codes[span], np.int16)
            self.codes[span, -1:] = self._backend.to_device(exponents[span, None], np.int16)[:, :1]
