import io

import numpy as np
import pyarrow as pa
import pytest

from gpu_birch.io.errors import InputError

X = np.random.default_rng(0).normal(size=(500, 3))


def test_multi_frame_zstd_is_decompressed(tmp_path, read, pipe_of):
    np.save(uncompressed := io.BytesIO(), X)
    halves = uncompressed.getvalue()[:5000], uncompressed.getvalue()[5000:]
    frames = b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves)
    (path := tmp_path / "x.npy.zst").write_bytes(frames)
    np.testing.assert_array_equal(read(tmp_path), X)
    np.testing.assert_array_equal(read(pipe_of(frames)), X)
    path.write_bytes(frames[:-20])
    with pytest.raises(InputError, match="truncated"):
        read(path)
