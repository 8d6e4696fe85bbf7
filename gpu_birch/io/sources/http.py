"""HTTP specifics: URL encoding, client options, index pages and response validation."""

import re
import string
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from gpu_birch.io.sources.remote_errors import VersionMismatchError

_SOCKET_TIMEOUT_SECONDS = 60
_UNESCAPED_CHARACTERS = "".join(sorted(set(string.punctuation) - set('"<>')))


def encode_url(address: str) -> str:
    """Percent-encode only what a request target cannot contain, so that a signed URL is sent unchanged."""
    import yarl

    origin = re.split(r"(?<![:/])[/?#]", address, maxsplit=1)[0]
    target = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", address.removeprefix(origin))
    return str(yarl.URL(origin)).rstrip("/") + quote(target, _UNESCAPED_CHARACTERS)


def get_http_options() -> dict[str, Any]:
    """Return the options for fsspec's `HTTPFileSystem`."""
    import aiohttp

    # By default aiohttp ends a download after 5 minutes, ignores proxy variables and re-encodes redirects.
    timeout = aiohttp.ClientTimeout(
        total=None, sock_connect=_SOCKET_TIMEOUT_SECONDS, sock_read=_SOCKET_TIMEOUT_SECONDS
    )
    client_options = {
        "timeout": timeout,
        "trust_env": True,
        "requote_redirect_url": False,
        "headers": {"Accept-Encoding": "identity"},  # Sizes and ETags differ between content encodings.
    }
    return {"client_kwargs": client_options, "encoded": True, "retries": 0}


async def check_response(metadata: dict[str, Any], response: Any) -> None:
    """Raise VersionMismatchError unless `response` is of the file version that `metadata` describes."""
    headers, actual = response.headers, {}
    if response.status in (206, 416) and (match := re.search(r"/(\d+)", headers.get("Content-Range", ""))):
        actual["size"] = match[1]
    if response.status == 200 and "Content-Encoding" not in headers:
        actual["size"] = headers.get("Content-Length")
    if response.status in (200, 206):
        actual["ETag"] = headers.get("ETag")
    # A 200 response of generated content may have the current time as its timestamp.
    if response.status == 206:
        actual["Last-Modified"] = headers.get("Last-Modified")
    for field, value in actual.items():
        expected = metadata.get(field)
        if None not in (value, expected) and value.removeprefix("W/") != str(expected).removeprefix("W/"):
            raise VersionMismatchError(f"expected {field} {expected}, got {value}")


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link.strip())


def parse_index_page(html: str, page_url: str) -> list[tuple[str, str]]:
    """Return the percent-encoded name and the query of each direct child that the page links to."""
    parser, page = _LinkParser(), urlsplit(page_url)
    parser.feed(html)
    children: dict[str, tuple[str, str]] = {}
    for link in parser.links:
        target = urlsplit(urljoin(page_url, link))
        directory, _, name = target.path.removesuffix("/").rpartition("/")
        is_child = target.hostname == page.hostname and unquote(f"{directory}/") == unquote(page.path or "/")
        # Of several links to one file, prefer one without a query such as ?action=edit.
        if is_child and name and not (target.query and unquote(name) in children):
            children[unquote(name)] = name, target.query
    return list(children.values())
