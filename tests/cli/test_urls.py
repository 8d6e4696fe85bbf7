"""Inputs, outputs and models at URLs, through the commands and `read_chunks`."""

import gzip
import io
import signal
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_birch import BICO, load, read_chunks
from gpu_birch.io.sources.credentials import hide_credentials
from gpu_birch.io.sources.paths import Url


def read_rows(*inputs, **options):
    return np.concatenate(list(read_chunks(inputs, **options)))


@pytest.fixture
def shards(X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    Path("d/more").mkdir(parents=True)
    frame[:1000].to_parquet("d/2.parquet")
    frame[1000:2000].to_csv("d/10.csv.gz", index=False)
    np.save("d/more/1 a.npy", X[2000:])
    Path("d/_SUCCESS").touch()


def test_directories_and_globs_expand_on_every_file_system(X, shards, http_server, s3):
    s3.put("d", "bucket/d", recursive=True)
    with zipfile.ZipFile("d.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in Path("d").rglob("*"):
            archive.write(path)
    for template in [
        "s3://bucket/{}",
        http_server.url + "/{}",
        "zip://{}::d.zip",
        f"zip://{{}}::{http_server.url}/d.zip",
    ]:
        for name in ["d", "d/", "d/**"]:
            np.testing.assert_array_equal(read_rows(template.format(name)), X, err_msg=template + name)
        np.testing.assert_array_equal(read_rows(template.format("d/*/*.npy")), X[2000:])
        with pytest.raises(ValueError, match="no such file"):
            read_chunks(template.format("d/*.xyz"))
    np.testing.assert_array_equal(read_rows("zip://::d.zip"), X)
    np.testing.assert_array_equal(read_rows(Path("x.npy").absolute().as_uri()), X)


def test_zarr_store_is_read_from_a_bucket(X, s3):
    pytest.importorskip("zarr").save_array("x.zarr", X)
    s3.put("x.zarr", "bucket/stores/x.zarr", recursive=True)
    np.testing.assert_array_equal(read_rows("s3://bucket/stores"), X)


def test_hdf5_file_is_read_from_a_bucket(X, s3):
    with pytest.importorskip("h5py").File("x.h5", "w") as file:
        file["rows"] = X
    s3.put("x.h5", "bucket/x.h5")
    np.testing.assert_array_equal(read_rows("s3://bucket/x.h5"), X)


def test_delta_table_is_read_from_a_bucket(X, s3):
    deltalake = pytest.importorskip("deltalake")
    for rows in [X[:10], X[10:30]]:
        deltalake.write_deltalake("table", pd.DataFrame(rows, columns=list("abcd")), mode="overwrite")
    s3.put("table", "bucket/table", recursive=True)
    np.testing.assert_array_equal(read_rows("s3://bucket/table"), X[10:30])
    with pytest.raises(ValueError, match="does not list it"):
        read_chunks("s3://bucket/table/*.parquet")


def test_fit_resume_predict_and_update_accept_bucket_urls(cli, X, shards, s3, monkeypatch):
    s3.put("d", "bucket/job", recursive=True)
    command = "fit s3://bucket/job -k 3 --seed 0 -o s3://bucket/m"
    with monkeypatch.context() as patch:
        original = BICO.partial_fit
        patch.setattr(
            BICO, "partial_fit", lambda *a, **k: (original(*a, **k), signal.raise_signal(signal.SIGINT))
        )
        cli(command, error="s3://bucket/m.checkpoint is a usable model of 1,000 rows")
    cli(f"{command} --resume")
    assert not s3.exists("bucket/m.checkpoint")
    expected = BICO(3, random_state=0).fit(X)
    np.testing.assert_array_equal(load("s3://bucket/m").cluster_centers_, expected.cluster_centers_)

    cli("predict s3://bucket/m s3://bucket/job -o s3://bucket/labels.npy")
    np.testing.assert_array_equal(np.load(io.BytesIO(s3.cat("bucket/labels.npy"))), expected.labels_)
    for _ in range(2):
        cli("predict s3://bucket/m x.csv --partition -o s3://bucket/parts")
    assert pq.read_table("bucket/parts", filesystem=s3).sort_by("row")["label"].to_pylist() == list(
        expected.labels_
    )
    np.save("grown.npy", np.vstack([X[2000:], X[:50] + 1]))
    s3.put("grown.npy", "bucket/job/more/1 a.npy")
    assert cli("fit s3://bucket/job --update -o s3://bucket/m --json").json["n_samples_seen"] == 3050
    assert cli("fit d --update -o s3://bucket/m --json").json["n_samples_seen"] == 3050
    cli(command, error="extended by --update")
    cli("fit x.npy -k 3 -o s3://bucket/labels.npy", error="is not a model")
    cli("fit x.npy -k 3 -o s3://nowhere/m", error="the bucket s3://nowhere does not exist")
    cli("predict s3://bucket/m s3://bucket/job -o s3://bucket/job/2.parquet", error="overwrite an input")


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["big.npy", "big.npy.gz", "big.parquet"])
def test_download_resumes_after_disconnect(cli, http_server, has_ranges, name):
    X = np.random.default_rng(0).normal(size=(40_000, 4))
    np.save("big.npy", X)
    Path("big.npy.gz").write_bytes(gzip.compress(Path("big.npy").read_bytes(), 1))
    pd.DataFrame(X, columns=list("abcd")).to_parquet("big.parquet")
    http_server.has_ranges, http_server.disconnect_offsets = has_ranges, [300_001, 900_001]
    np.testing.assert_array_equal(read_rows(f"{http_server.url}/{name}"), X)
    assert not http_server.disconnect_offsets


def test_persistent_failure_or_changed_file_aborts_fit(cli, X, http_server):
    np.save("big.npy", np.tile(X, (10, 1)))
    http_server.disconnect_offsets = [300_000] * 20
    cli(f"fit {http_server.url}/big.npy -k 3 -o m", error=f"{http_server.url}/big.npy: ")
    http_server.disconnect_offsets, http_server.on_disconnect = (
        [300_000],
        lambda: np.save("big.npy", np.tile(X, (11, 1))),
    )
    cli(f"fit {http_server.url}/big.npy -k 3 -o m", error="changed while it was being read")
    cli(f"fit x.npy -k 3 -o {http_server.url}/m", error="can only be read")
    assert not Path("m").exists()


def test_parquet_fetches_only_the_columns_used(X, http_server):
    texts = [np.random.default_rng(row).bytes(1000).hex() for row in range(len(X))]
    pq.write_table(pa.table({"text": texts, "vector": list(X)}), "t.parquet", row_group_size=1000)
    np.testing.assert_array_equal(read_rows(f"{http_server.url}/t.parquet"), X)
    assert http_server.sent_bytes < Path("t.parquet").stat().st_size / 10


def test_credentials_are_absent_from_models_and_messages(cli, X, http_server):
    def sign_url(name):
        return f"{http_server.url.replace('://', '://me:SECRET@')}/{name}?signature=SECRET"

    Path("bad.csv").write_text("a,b\n1,2\n3,\n")
    results = [
        cli(f"fit {sign_url('x.csv')} -k 3 -o m"),
        cli(f"info {sign_url('m')}"),
        cli(f"predict {sign_url('m')} {sign_url('x.npy')} -o out.csv"),
        cli(f"fit {sign_url('bad.csv')} -k 1 -o m", error=f"{http_server.url}/bad.csv, row 3"),
        cli(f"fit {sign_url('none.csv')} -k 1 -o m", error=f"{http_server.url}/none.csv: no such file"),
        cli(f"info {sign_url('x.csv')}", error="not a gpu_birch model"),
        cli(f"info m {sign_url('m')}", error="extra argument"),
    ]
    assert not any("SECRET" in result.output for result in results)
    assert b"SECRET" not in Path("m").read_bytes()
    http_server.on_request = lambda handler: 403
    for call in [read_chunks, load]:
        with pytest.raises(OSError, match="403") as caught:
            call(sign_url("forbidden.csv"))
        assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:se/cr+et@bucket/a.npy", "s3://bucket/a.npy"),
        ("sftp://me:p@ss@host:22/a.npy", "sftp://host:22/a.npy"),
        ("zip://a.csv::https://token@host/b.zip?sig=1&x=2", "zip://a.csv::https://host/b.zip"),
        ("https://host:8000/a@2.npy", "https://host:8000/a@2.npy"),
        ("hf://datasets/org/name@main/a?.parquet", "hf://datasets/org/name@main/a?.parquet"),
    ],
)
def test_url_string_omits_credentials(url, expected):
    assert str(Url(url)) == hide_credentials(url) == expected
