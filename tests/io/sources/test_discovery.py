import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError
from gpu_birch.io.sources.discovery import find_sources


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(**files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read_sorted_values(*inputs):
    return sorted(np.concatenate(list(read_chunks(inputs))).ravel().tolist())


def test_file_with_several_paths_is_read_once():
    write_files(**{"d/day1/a.csv": "1\n", "d/day2/a.csv": "2\n"})
    Path("d/latest").symlink_to("day2")
    Path("d/day1/up").symlink_to("..")
    Path("d/link.csv").symlink_to("day1/a.csv")
    os.link("d/day1/a.csv", "d/hard.csv")
    sources, notices = find_sources(["d", "d/day1/a.csv", "d/*/a.csv"])
    assert [source.name for source in sources] == ["d/day1/a.csv", "d/day2/a.csv"]
    assert "duplicate paths" in notices[0]
    assert [source.name for source in find_sources(["d/day1"])[0]] == ["d/day1/a.csv"]


def test_non_data_files_are_skipped():
    write_files(**{"d/a.csv": "1\n", "d/README.txt": "2\n", "d/config.json": '{"dim": 1}', "d/plot.PNG": "x"})
    sources, notices = find_sources(["d"])
    assert [source.name for source in sources] == ["d/a.csv"]
    assert notices == ["skipped non-data files: 'd/README.txt', 'd/config.json', 'd/plot.PNG'"]


@pytest.mark.parametrize("name", ["part-00001", "b.xlsx", "b.csv.lz4", "b.json"])
def test_file_of_unknown_format_is_rejected(name):
    write_files(**{"d/a.csv": "1\n", f"d/{name}": '{"a": 1}\n{"a": 2}\n'})
    with pytest.raises(InputError, match=f"d/{name} may contain rows.*'d/\\*.csv'"):
        read_chunks("d")


@pytest.mark.parametrize(
    ("names", "advice"),
    [(["a.npy", "b.npy", "c.csv"], r"as in 'd/\*.npy'"), (["README.txt"], "pass --format")],
)
def test_unknown_format_error_suggests_a_glob_that_matches(names, advice):
    write_files(**{f"d/{name}": "1\n" for name in ["0.len", *names]})
    with pytest.raises(InputError, match=advice):
        find_sources(["d"])


def test_delta_table_with_absolute_paths_or_unused_column_mapping_is_read():
    deltalake = pytest.importorskip("deltalake")
    versions = {"delta.minReaderVersion": "2", "delta.minWriterVersion": "5"}
    deltalake.write_deltalake("source", pa.table({"x": [0.5]}), configuration=versions)
    log_name = "_delta_log/00000000000000000000.json"
    log = Path("source", log_name).read_text()
    write_files(
        **{f"clone/{log_name}": log.replace('"path":"', f'"path":"{Path("source").absolute().as_uri()}/')}
    )
    assert read_sorted_values("source") == read_sorted_values("clone") == [0.5]
    write_files(**{f"clone/{log_name}": log.replace('"path":"', '"path":"memory://source/')})
    with pytest.raises(InputError, match="another file system"):
        read_chunks("clone")


def test_delta_partition_values_missing_from_paths_are_rejected():
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake("t", pa.table({"x": [0.5], "day": [1]}), partition_by="day")
    log_path = Path("t/_delta_log/00000000000000000000.json")
    log_path.write_text(log_path.read_text().replace("day=1/", "ab/"))
    with pytest.raises(InputError, match="partition values"):
        read_chunks("t")


def test_delta_table_yields_current_rows():
    deltalake = pytest.importorskip("deltalake")
    for first in [0.5, 10.5]:
        rows = pa.table({"x": np.arange(first, first + 3), "day": ["a b%:", "c", "c"]})
        deltalake.write_deltalake("lake/t", rows, mode="append", partition_by="day")
    deltalake.DeltaTable("lake/t").delete("x = 1.5")
    assert read_sorted_values("lake/t") == read_sorted_values("lake") == [0.5, 2.5, 10.5, 11.5, 12.5]
    for subset in ["lake/t/*/*.parquet", "lake/t/day=c"]:
        with pytest.raises(InputError, match="does not list it as current"):
            read_chunks(subset)
    deltalake.write_deltalake("marked", rows, configuration={"delta.enableDeletionVectors": "true"})
    with pytest.raises(InputError, match="Delta table with deletionVectors"):
        read_chunks("marked")


@pytest.mark.parametrize(
    ("manifest", "table_type"),
    [
        ("metadata/00001-a.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_versions/1.manifest", "Lance"),
    ],
)
def test_unsupported_table_formats_are_rejected(manifest, table_type):
    write_files(**{f"t/{manifest}": "{}"})
    Path("t/data").mkdir()
    for name in "ab":
        pq.write_table(pa.table({"x": [0.5]}), f"t/data/{name}.parquet")
    for name in ["t", "t/data", "t/data/*"]:
        with pytest.raises(InputError, match=f"t is an? {table_type} table"):
            read_chunks(name)


@pytest.mark.parametrize("saved_to_disk", [True, False])
def test_hugging_face_cache_files_are_excluded(saved_to_disk):
    write_files(**{"d/train/dataset_info.json": "{}"})
    if saved_to_disk:
        write_files(**{"d/train/state.json": json.dumps({"_data_files": [{"filename": "data-0.arrow"}]})})
    for name, value in [("data-0", 0.5), ("cache-1a2b", 1.5)]:
        pyarrow.feather.write_feather(pa.table({"x": [value]}), f"d/train/{name}.arrow")
    assert read_sorted_values("d") == [0.5]
    assert read_sorted_values("d/train/cache-1a2b.arrow") == [1.5]
    with pytest.raises(InputError, match="does not list it"):
        read_chunks("d/train/*.arrow")
