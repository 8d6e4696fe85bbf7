"""Fixtures for an HTTP server and an S3 mock, both on loopback."""

import re
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest


class RangeRequestHandler(SimpleHTTPRequestHandler):
    """Serves a directory, as configured by the attributes that the `http_server` fixture sets."""

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests.append((self.command, self.path, self.headers.get("Range")))
        if status := server.on_request(self):
            self.send_response(status)
            self.send_header("Location", server.redirect_target)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        if not path.is_file():
            return getattr(super(), f"do_{self.command}")()
        content = path.read_bytes()
        match = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(match[1]), min(int(match[2]) + 1, len(content))) if match else (0, len(content))
        self.send_response(200 if not match else 206 if start < stop else 416)
        self.send_header("Content-Length", str(max(stop - start, 0)))
        if match:
            self.send_header(
                "Content-Range", f"bytes {f'{start}-{stop - 1}' if start < stop else '*'}/{len(content)}"
            )
        checksum = zlib.crc32(content)
        if server.validator:
            self.send_header(
                server.validator,
                f'"{checksum}"' if server.validator == "ETag" else self.date_time_string(checksum),
            )
        self.end_headers()
        if self.command == "GET":
            if (
                server.disconnect_offsets
                and start <= server.disconnect_offsets[0] < stop
                and (match or not self.headers["Range"])
            ):
                stop = server.disconnect_offsets.pop(0)
                server.on_disconnect()
            server.sent_bytes += stop - start
            self.wfile.write(content[start:stop])
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def no_retry_delay(monkeypatch):
    from gpu_birch.io.sources import remote_errors

    monkeypatch.setattr(remote_errors, "_RETRY_DELAY_SECONDS", [0] * len(remote_errors._RETRY_DELAY_SECONDS))


@pytest.fixture
def http_server(tmp_path, monkeypatch, no_retry_delay):
    """Serves `tmp_path`. If `on_request(handler)` returns a status, that is the response."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeRequestHandler, directory=tmp_path)) as server:
        server.has_ranges, server.validator, server.redirect_target = True, "ETag", "/"
        server.disconnect_offsets, server.requests, server.sent_bytes = [], [], 0
        server.on_request = server.on_disconnect = lambda *_: None
        server.handle_error = lambda *_: None  # Clients close responses that they do not need.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """An s3fs client of a moto server that has a bucket named "bucket"."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    missing_file = str(tmp_path_factory.mktemp("aws") / "none")
    settings = {
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], endpoint),
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"], "testing"),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], missing_file),
        **dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"], "us-east-1"),
        **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "AWS_ALLOW_HTTP"], "true"),
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.delenv("AWS_PROFILE", raising=False)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "use_listings_cache": False})
        store = fsspec.filesystem("s3")
        store.makedirs("bucket", exist_ok=True)
        yield store
    server.stop()
