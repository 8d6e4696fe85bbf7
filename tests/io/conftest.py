import os
import threading
from contextlib import suppress

import numpy as np
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.chunks.chunk import Position
from gpu_birch.io.chunks.dataset import Dataset
from gpu_birch.io.options import ReadOptions
from gpu_birch.io.sources.discovery import find_sources


@pytest.fixture(scope="session")
def read():
    """Return a function that reads all rows, and asserts that small chunks and a resumed read match them."""

    def read_rows(inputs, **options):
        expected = np.concatenate(list(read_chunks(inputs, **options)))
        sources, _ = find_sources(inputs if isinstance(inputs, list) else [inputs])
        if any(source.is_pipe for source in sources):
            return expected
        small_chunk_options = ReadOptions(**options, chunk_bytes=max(expected.nbytes // 7, 16))

        def read_from_position(start):
            with Dataset(sources, small_chunk_options) as dataset, dataset.prefetch_chunks(start) as chunks:
                return [(chunk.filter_valid_rows("euclidean", True)[0].X, chunk.end) for chunk in chunks]

        uninterrupted = read_from_position(Position())
        middle = len(uninterrupted) // 2
        resumed = uninterrupted[: middle + 1] + read_from_position(uninterrupted[middle][1])
        for parts in (uninterrupted, resumed):
            np.testing.assert_array_equal(np.concatenate([X for X, _ in parts]), expected)
        return expected

    return read_rows


@pytest.fixture
def pipe_of(tmp_path):
    """Return a function that creates a named pipe and writes `content` to it in a thread."""

    def create_pipe(content):
        path = tmp_path / f"pipe{len(list(tmp_path.iterdir()))}"
        os.mkfifo(path)

        def write_content():
            with suppress(BrokenPipeError):
                path.write_bytes(content)

        threading.Thread(target=write_content, daemon=True).start()
        return path

    return create_pipe
