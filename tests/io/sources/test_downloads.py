"""Remote reads: one version per file, one layer of retries, unmodified URLs and no logged credentials."""

import io
import logging
import os
import tarfile
import traceback
import zipfile
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pytest

from gpu_birch import read_chunks
from gpu_birch.io.errors import InputError
from gpu_birch.io.sources.discovery import find_sources
from gpu_birch.io.sources.downloads import open_binary
from gpu_birch.io.sources.paths import Url

CSV = b"a,b\n1.5,2.5\n3.5,4.5\n"
SIZE = 200_000
CHANGED = "changed while it was being read"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_rows(name):
    return np.concatenate(list(read_chunks(name)))


def create_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x.csv", content)
    return buffer.getvalue()


@pytest.fixture(params=["ETag", "Last-Modified", "s3", "local"])
def storage(request):
    """The URL of a directory, and a function that writes a file into it."""

    def write_file(name, content):
        Path(name).write_bytes(content)
        os.utime(name, (0, zlib.crc32(content)))  # Independent of the clock's resolution.

    if request.param == "s3":
        s3, url = request.getfixturevalue("s3"), "s3://bucket/versions"
        yield url, lambda name, content: s3.pipe(f"{url}/{name}", content)
        s3.rm(url, recursive=True)
    elif request.param == "local":  # Represents the file systems without conditional requests.
        yield f"local://{Path.cwd()}", write_file
    else:
        server = request.getfixturevalue("http_server")
        server.validator = request.param
        yield server.url, write_file


@pytest.mark.parametrize("new_size", [10, SIZE, 2 * SIZE])
@pytest.mark.parametrize("bytes_before_change", [0, SIZE // 2])
def test_replaced_file_raises(storage, new_size, bytes_before_change):
    directory, write_file = storage
    write_file("x.bin", b"1" * SIZE)
    (url,) = Url(directory).iterdir()
    assert url.size == SIZE
    file = open_binary(url) if bytes_before_change else None
    assert not file or file.read(bytes_before_change) == b"1" * bytes_before_change
    write_file("x.bin", b"2" * new_size)
    with pytest.raises(OSError, match=CHANGED):
        (file or open_binary(url)).read()


def test_replaced_archive_raises(storage):
    directory, write_file = storage
    write_file("x.zip", create_zip(b"1" * 20 * SIZE))
    with open_binary(Url(f"zip://x.csv::{directory}/x.zip")) as file:
        assert file.read(10) == b"1" * 10
        write_file("x.zip", create_zip(b"2" * 20 * SIZE))
        with pytest.raises(OSError, match=CHANGED):
            file.read(10 * SIZE)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_server_without_validator_is_streamed_and_verified_on_reconnect(http_server, is_replaced):
    Path("x.bin").write_bytes(b"1" * SIZE)
    http_server.validator = None
    with open_binary(Url(f"{http_server.url}/x.bin")) as file:
        assert not file.seekable()
        assert file.read(10) == b"1" * 10
        file.raw._close_connection()
        Path("x.bin").write_bytes((b"2" if is_replaced else b"1") * SIZE)
        if is_replaced:
            with pytest.raises(OSError, match=CHANGED):
                file.read()
        else:
            assert file.read() == b"1" * (SIZE - 10)


def test_server_that_stops_serving_ranges_raises_instead_of_truncating(http_server):
    Path("x.bin").write_bytes(b"1" * SIZE)
    with open_binary(Url(f"{http_server.url}/x.bin")) as file:
        file.read(SIZE // 2)
        http_server.has_ranges = False
        with pytest.raises(OSError, match="range"):
            file.read()


@pytest.mark.parametrize("has_ranges", [True, False])
def test_remote_archives_are_read(http_server, has_ranges):
    http_server.has_ranges = has_ranges
    Path("x.csv").write_bytes(CSV)
    Path("x.zip").write_bytes(create_zip(CSV))
    with tarfile.open("x.tar.gz", "w:gz") as archive:
        archive.add("x.csv")
    for protocol, name in [("zip", "x.zip"), ("tar", "x.tar.gz")]:
        assert read_rows(f"{protocol}://x.csv::{http_server.url}/{name}").tolist() == [[1.5, 2.5], [3.5, 4.5]]


@pytest.mark.parametrize("shards", [None, (20, 4)])
@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"other")])
def test_zarr_store_reads_the_listed_version_or_raises(http_server, shards, change):
    zarr = pytest.importorskip("zarr")
    from gpu_birch.io.sources.zarr_store import RemoteZarrStore

    X = np.arange(160.0).reshape(40, 4)
    zarr.create_array("x.zarr", data=X, chunks=(10, 4), shards=shards)
    array = zarr.open(RemoteZarrStore(Url(f"{http_server.url}/x.zarr")), mode="r")
    np.testing.assert_array_equal(array[5:], X[5:])
    change(Path("x.zarr/c/1/0"))
    with pytest.raises(OSError, match=f"{CHANGED}|no such file"):
        array[:]


def test_zarr_store_without_index_pages_names_the_cause(http_server):
    Path("x.zarr").mkdir()
    Path("x.zarr/zarr.json").write_text("{}")
    http_server.on_request = lambda handler: None if handler.path.endswith(".json") else 404
    with pytest.raises(InputError, match="without index pages"):
        read_chunks(f"{http_server.url}/x.zarr")


@pytest.mark.parametrize("template", ["{}/x.csv", "zip://x.csv::{}/x.zip"])
@pytest.mark.parametrize(("status", "expected_count"), [(503, 5), (429, 5), (400, 1), (403, 1)])
def test_http_request_is_attempted_at_most_five_times(http_server, template, status, expected_count):
    Path("x.csv").write_bytes(CSV)
    Path("x.zip").write_bytes(create_zip(CSV))
    http_server.on_request = lambda handler: status if handler.headers["Range"] else None
    with pytest.raises((OSError, InputError), match=str(status)):
        read_rows(template.format(http_server.url))
    assert sum(bool(byte_range) for *_, byte_range in http_server.requests) == expected_count


def test_s3_request_is_attempted_five_times(s3, http_server, monkeypatch):
    Path("bucket").mkdir()
    Path("bucket/x.csv").write_bytes(CSV)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": http_server.url})
    http_server.on_request = lambda handler: 503 if handler.headers["Range"] else None
    with pytest.raises(OSError, match="Unavailable"):
        open_binary(Url("s3://bucket/x.csv")).read()
    assert sum(bool(byte_range) for *_, byte_range in http_server.requests) == 5


@pytest.mark.parametrize(
    "template", ["{}/d/x.csv?s=SECRET", "{}/d/?s=SECRET", "zip://x.csv::{}/x.zip?s=SECRET"]
)
def test_transient_errors_are_retried_without_logging_credentials(http_server, caplog, template):
    Path("d").mkdir()
    Path("d/x.csv").write_bytes(CSV)
    Path("x.zip").write_bytes(create_zip(CSV))
    url = template.format(http_server.url.replace("://", "://me:SECRET@"))
    caplog.set_level(logging.DEBUG)
    http_server.on_request = lambda handler: 503 if len(http_server.requests) % 3 else None
    assert len(read_rows(url)) == 2
    http_server.on_request = lambda handler: 503
    with pytest.raises(OSError, match="503") as caught:
        read_rows(url)
    output = caplog.text + "".join(traceback.format_exception(caught.value))
    assert "127.0.0.1" in caplog.text
    assert "SECRET" not in output and "Authorization" not in output


@pytest.mark.parametrize("is_redirected", [False, True])
@pytest.mark.parametrize("query", ["t=10%3A00%3a00Z&s=a%2Fb%2Bc%3D%7E", "s=a+b/c=&r=x::y,[1]|"])
def test_signed_url_is_sent_unchanged(http_server, query, is_redirected):
    Path("day=1").mkdir()
    Path("day=1/x.csv").write_bytes(CSV)
    target = http_server.redirect_target = f"/day%3D1/x.csv?{query}"
    http_server.on_request = lambda handler: {target: None, "/start.csv": 302}.get(handler.path, 403)
    assert len(read_rows(http_server.url + ("/start.csv" if is_redirected else target))) == 2


@pytest.mark.parametrize("name", ["a b.csv", "größe.csv", "100%.csv"])
def test_unencoded_characters_in_a_url_are_encoded(http_server, name):
    Path(name).write_bytes(CSV)
    assert len(read_rows(f"{http_server.url}/{name}")) == 2


@pytest.mark.parametrize("pattern", ["d", "d/", "d/*.csv", "*/*.csv", "**/*.csv"])
def test_index_page_links_are_resolved_in_every_form(http_server, pattern):
    Path("d").mkdir()
    links = {
        "1.csv": "1.csv",
        "2T10:00.csv": "./2T10:00.csv",
        "3 a.csv": "/d/3%20a.csv",
        "4&b.csv": "../d/4&amp;b.csv#top",
        "5.csv": f"{http_server.url}/d/5.csv",
        "6.csv": "6.csv?download=1",
    }
    other_links = [
        "../",
        "./",
        "?C=N;O=D",
        "./1.csv",
        "1.csv?edit",
        "/other.csv",
        "mailto:me",
        "//localhost/d/7.csv",
    ]
    Path("d/index.html").write_text(
        "".join(f'<A href="{link}">x</A>' for link in [*links.values(), *other_links])
    )
    for index, name in enumerate(links):
        Path("d", name).write_text(f"{index}.5\n")
    url = f"{http_server.url.replace('://', '://me:password@')}/{pattern}"
    assert read_rows(url).ravel().tolist() == [index + 0.5 for index in range(len(links))]
    assert find_sources([url])[1] == []
