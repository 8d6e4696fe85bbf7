import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_birch.io.output.grouping import ClusterSorter, SmallestKeySelector, select_rows
from gpu_birch.io.output.partitions import write_partition


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr("gpu_birch.io.output.grouping._SLICE_BYTES", 10)
    for name in ["grouping._RUN_BYTES", "grouping._MERGE_BYTES", "partitions._MIN_FILE_BYTES"]:
        monkeypatch.setattr(f"gpu_birch.io.output.{name}", 8000)
    monkeypatch.setattr("gpu_birch.io.output.partitions._ROW_GROUP_BYTES", 2000)
    monkeypatch.setattr("gpu_birch.io.output.partitions.MAX_FILES", 8)


@pytest.fixture(params=[1, 7, 100_000])
def k(request):
    return request.param


@pytest.fixture
def table(k):
    """Half of the rows are in one cluster, and some have the label -1."""
    rng = np.random.default_rng(k)
    labels = np.where(rng.random(10_000) < 0.5, k // 2, rng.integers(-1, k, 10_000)).astype(np.int32)
    return pa.table({"label": labels, "row": np.arange(10_000), "key": rng.integers(500, size=10_000) / 2})


def create_sorter(tables, k, directory):
    sorter = ClusterSorter(k, directory / "spill")
    for table in tables:
        sorter.add_table(table)
    return sorter


def split_table(table):
    return [table[start : start + 170] for start in range(0, len(table), 170)]


def test_partition_is_sorted_with_bounded_files_and_row_groups(table, k, tmp_path):
    sorter = create_sorter(split_table(table), k, tmp_path)
    batches = list(sorter.iterate_sorted_tables())
    assert max(batch.nbytes for batch in batches) < 12_000
    count = write_partition(batches, sorter.byte_count, tmp_path / "out", tmp_path)
    files = [pq.ParquetFile(path) for path in sorted((tmp_path / "out").iterdir())]
    assert 1 < len(files) == count <= 8
    assert pa.concat_tables(file.read() for file in files) == table.sort_by("label")
    labels = [set(file.read()["label"].to_pylist()) for file in files]
    assert sum(map(len, labels)) == len(set.union(*labels))
    for file in files:
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            statistics = group.column(0).statistics
            assert group.num_rows <= 100 or statistics.min == statistics.max


@pytest.mark.parametrize("count", [1, 5, 3000])
def test_selector_finds_the_smallest_keys_of_each_cluster(table, k, count, tmp_path):
    selector = SmallestKeySelector(k, count)
    candidates = [
        chunk.filter(selector.add_candidates(*(chunk[name].to_numpy() for name in ["label", "key", "row"])))
        for chunk in split_table(table)
    ]
    chosen = pa.concat_tables(
        select_rows(
            create_sorter(candidates, k, tmp_path).iterate_sorted_tables(), selector.get_selected_rows()
        )
    )
    expected = (
        table.to_pandas()
        .query("label >= 0")
        .sort_values(["label", "key", "row"])
        .groupby("label")
        .head(count)
    )
    assert chosen["row"].to_pylist() == expected["row"].tolist()
