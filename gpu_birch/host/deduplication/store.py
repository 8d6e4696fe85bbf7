"""The kept rows of earlier blocks, in temporary files, grouped by cluster."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from gpu_birch.host.backends.base import Backend
from gpu_birch.host.backends.matrices import allocate_host_matrix
from gpu_birch.host.backends.records import Matrix
from gpu_birch.host.deduplication.search import Members

_PAGE_BYTES = 16 << 20  # The maximum size of one read or write.
_KEY_DTYPE = np.dtype([("label", np.uint32), ("row", np.int64)])


class Page(NamedTuple):
    vectors: np.ndarray  # A float32 matrix on the host.
    members: Members  # Indexes `vectors`.
    row_indices: np.ndarray  # int64: the input row of each vector.


class KeptRowStore:
    """Stores one run per block, sorted by cluster. Only the cluster offsets are in memory."""

    def __init__(self, n_clusters: int, width: int, directory: Path | None) -> None:
        self._n_clusters, self._directory = n_clusters, directory
        self._vectors = allocate_host_matrix(max(_PAGE_BYTES // (4 * width), 1), width, np.float32)
        self._keys = np.empty(len(self._vectors), _KEY_DTYPE)
        self._files: list[IO[bytes]] = []  # The vector file and the key file, in the same record order.
        self._totals = np.zeros(n_clusters + 1, np.int64)  # The cumulative sizes of the clusters.
        self._run_offsets: list[np.ndarray] = []  # For each run, int64 [cluster + 1], in records.

    def append_run(self, backend: Backend, points: Matrix, members: Members, row_indices: np.ndarray) -> None:
        """Store `points[members.rows]`. `row_indices` has an entry for every row of `points`."""
        while len(self._files) < 2:
            self._files.append(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
        vector_file, key_file = self._files
        vector_file.seek(0, os.SEEK_END)
        first_record = key_file.seek(0, os.SEEK_END) // _KEY_DTYPE.itemsize
        for start in range(0, len(members.rows), len(self._vectors)):
            vector_file.write(backend.to_host(points, members.rows[start : start + len(self._vectors)]).data)
        key_file.write(np.rec.fromarrays([members.labels, row_indices[members.rows]], _KEY_DTYPE).tobytes())
        offsets = np.searchsorted(members.labels, np.arange(self._n_clusters + 1))
        self._run_offsets.append(first_record + offsets)
        self._totals += offsets

    def iterate_pages(self) -> Iterator[Page]:
        """Yield all stored rows, with each cluster in as few pages as possible. Pages share one buffer."""
        totals, first, capacity = self._totals, 0, len(self._keys)
        while first < self._n_clusters:
            last_fitting = int(np.searchsorted(totals, totals[first] + capacity, "right")) - 1
            last, count = max(last_fitting, first + 1), 0
            for offsets in self._run_offsets:
                start, stop = int(offsets[first]), int(offsets[last])
                while start < stop:
                    size = min(stop - start, capacity - count)
                    self._read_records(start, slice(count, count + size))
                    start, count = start + size, count + size
                    if count == capacity:
                        yield self._create_page(count)
                        count = 0
            if count:
                yield self._create_page(count)
            first = last

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def _read_records(self, first_record: int, target: slice) -> None:
        for file, buffer in zip(self._files, (self._vectors, self._keys), strict=True):
            file.seek(first_record * buffer.strides[0])
            file.readinto(buffer[target].view(np.uint8))  # type: ignore[attr-defined]

    def _create_page(self, count: int) -> Page:
        keys = self._keys[:count]
        order = np.argsort(keys["label"], kind="stable").astype(np.uint32)
        return Page(self._vectors[:count], Members(keys["label"][order], order), keys["row"])
