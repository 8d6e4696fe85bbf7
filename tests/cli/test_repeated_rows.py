"""Row identity, overlap detection, and data with inherent duplicate rows."""

import numpy as np
import pandas as pd
import pytest

from gpu_birch import BICO, load, read_chunks

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(6000, 4)).round(4), columns=list("abcd"))
SITES = TABLE[:500]


def write_files(*frames, suffix="csv", index=False):
    names = [f"new-{number}.{suffix}" for number in range(len(frames))]
    for name, frame in zip(names, frames, strict=True):
        getattr(frame, f"to_{suffix}")(name, index=index)
    return " ".join(names)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("mon", "tue", ""),
        ("x" * 300, "x" * 299 + "y", ""),
        (range(500), range(500, 1000), ""),
        (pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02"), ""),
        (20240101, 20240102, "--exclude other"),
        (1.5, 2.5, "--weight-column other"),
    ],
    ids=["text", "long-text", "id", "date", "excluded", "weight"],
)
def test_equal_features_with_another_column_value_are_new_rows(cli, suffix, first, second, options):
    names = write_files(SITES.assign(other=first), SITES.assign(other=second), suffix=suffix)
    cli(f"fit new-0.{suffix} -k 3 {options} -o m")
    cli(f"fit {names} --update {options} -o m")
    assert load("m").n_samples_seen_ == 1000
    assert cli(f"fit {names} -k 3 {options} -o both --json").json["rows_read"] == 1000


def test_converted_file_is_skipped_or_rejected(cli):
    frame = SITES.assign(id=range(500), name=[f"n{row}" if row % 9 else None for row in range(500)])
    cli(f"fit {write_files(frame)} -k 3 -o m")
    cli(f"fit {write_files(frame.iloc[:, ::-1], suffix='parquet')} --update -o m")
    cli(f"fit {write_files(frame.assign(added='x'))} --update -o m", error="about 500 rows")
    assert load("m").n_samples_seen_ == 500


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("frames", "overlap", "added"),
    [
        ([TABLE[:3300].sort_values("a").reset_index(drop=True)], "3,000", 3300),
        ([TABLE[100:2900]], "2,800", 2800),
        ([TABLE[1000:1005]], "5", 5),
        ([TABLE[2980:4000]], "20", 1020),
        ([TABLE[3000:4000], TABLE[3000:5000]], "1,000", 3000),
        ([TABLE[3000:5000], TABLE[3500:4000]], "500", 2500),
    ],
    ids=["sorted", "middle", "few", "boundary", "cumulative", "nested"],
)
def test_overlap_is_rejected_with_its_size(cli, frames, overlap, added, index):
    TABLE[:3000].to_csv("base.csv", index=index)
    cli("fit base.csv -k 3 -o m")
    command = f"fit base.csv {write_files(*frames, index=index)} --update -o m"
    cli(command, error=f"about {overlap} rows of new-{len(frames) - 1}.csv")
    assert load("m").n_samples_seen_ == 3000
    cli(f"{command} --allow-repeats")
    assert load("m").n_samples_seen_ == 3000 + added


def test_merge_rejects_overlapping_shards(cli):
    for name in write_files(TABLE[:3000], TABLE[2000:].sample(frac=1, random_state=0)).split():
        cli(f"fit {name} -k 3 -o {name}.model")
    cli("merge new-0.csv.model new-1.csv.model -o m", error="share about 1,000 rows")
    cli("merge new-0.csv.model new-1.csv.model --allow-repeats -o m")
    assert load("m").n_samples_seen_ == 7000


def test_update_skips_rows_that_python_read_from_files(cli):
    name = write_files(TABLE[:3000].assign(name="x"))
    BICO(3).fit(read_chunks(name, chunk_bytes=10_000)).save("m")
    cli(f"fit {write_files(TABLE[:3500].assign(name='x'))} --update -o m")
    assert load("m").n_samples_seen_ == 3500


def test_ratings_are_ingested_unless_a_file_is_duplicated(cli):
    ratings = pd.DataFrame(RNG.integers(1, 6, (900, 2)), columns=["a", "b"])
    ratings[:50].to_csv("first.csv", index=False)
    ratings[50:51].to_csv("single.csv", index=False)
    cli("fit first.csv single.csv -k 3 -o m")
    cli(f"fit {write_files(ratings[50:53], ratings[50:51], ratings[100:500])} --update -o m")
    assert load("m").n_samples_seen_ == 51 + 3 + 1 + 400
    cli(f"fit {write_files(ratings[500:700], ratings[500:])} --update -o m", error="about 200 rows")


def test_inputs_that_overlap_are_rejected_on_a_cluster(cli):
    pytest.importorskip("distributed")
    names = write_files(TABLE[:3000], TABLE[2000:])
    cli(f"fit {names} -k 3 --device cpu,cpu -o m", error="about 1,000 rows")
