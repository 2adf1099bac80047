"""HTTP with retries and a disk cache. URLs hold keys, so none is ever printed or stored."""

import base64
import hashlib
import os
import re
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import write_atomically

TIMEOUT_S = 30
RETRY_DELAYS_S = (0.5, 2.0, 8.0)
"""Assumed to outlast a restart of the server or a burst limit."""
MAX_RETRY_AFTER_S = 120
"""A server that asks for a longer wait has exhausted a quota; the download resumes later."""
MAX_RESPONSE_BYTES = 64 << 20
CACHE_LIFETIME_S = 30 * 86_400
"""Providers replace imagery, so cached responses expire. The period is assumed."""

_RETRIED_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# GDAL's prefixes are accepted. `Path` reduces "//" to "/".
_URL = re.compile(r"(?:/vsicurl/|(wms|wmts):)?([a-z][a-z0-9+]+):/+(.*)", re.IGNORECASE | re.DOTALL)


class FetchError(InputError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Response:
    status: int
    headers: Message
    body: bytes


def is_url(source: str | Path) -> bool:
    return bool(_URL.fullmatch(str(source))) and not os.path.lexists(source)


def normalize_url(source: str | Path) -> str:
    match = _URL.fullmatch(str(source).strip())
    assert match is not None
    url = f"{match[2].lower()}://{match[3]}"
    if match[1] and "service=" not in url.lower():
        url += f"{'&' if '?' in url else '?'}SERVICE={match[1].upper()}"
    return url


def describe_source(source: str | Path) -> str:
    """Return a path, or the host and file name of a URL: any other part may be a key."""
    if not is_url(source):
        return str(source)
    scheme, _, rest = normalize_url(source).partition("://")
    authority, _, path = re.split(r"[?#]", rest)[0].partition("/")
    host = authority.rpartition("@")[2]
    if not re.fullmatch(r"[\w.{}-]+(:\d+)?|\[[\da-fA-F:]+\](:\d+)?", host):
        host = "..."
    file_name = re.search(r"(?:^|/)([\w.-]+\.(?:tiff?|jp2))$", path, re.IGNORECASE)
    return f"{scheme}://{host}/..." + (f"/{file_name[1]}" if file_name else "")


def fetch_url(url: str, headers: dict[str, str] | None = None) -> Response:
    """GET `url`, retrying transient failures. Raises `FetchError`."""
    name = describe_source(url)
    for delay_s in (*RETRY_DELAYS_S, None):
        status = 0
        try:
            return _send_request(url, headers or {})
        except HTTPError as error:
            with error:
                status, cause = error.code, f"the server answered HTTP {error.code}"
                retry_after = error.headers.get("Retry-After", "")
            if status not in _RETRIED_STATUSES:
                break
            if delay_s and retry_after.isdecimal():
                delay_s = max(delay_s, int(retry_after))
        except ValueError:
            raise FetchError(f"{name}: is not a valid HTTP or HTTPS URL. Check it.") from None
        except (OSError, HTTPException) as error:
            # The text of an exception can quote the URL.
            reason = getattr(error, "reason", error)
            cause = (
                f"the request failed ({getattr(reason, 'strerror', '') or type(reason).__name__})"
            )
        if delay_s is None or delay_s > MAX_RETRY_AFTER_S:
            break
        time.sleep(delay_s)
    raise FetchError(
        f"{name}: {cause}. Check the URL, its key and the network, then repeat the command: "
        "what was fetched is cached.",
        status,
    )


def _send_request(url: str, headers: dict[str, str]) -> Response:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(
        quote(address, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "agcosplace", **headers}
    )
    if parts.username:
        credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(credentials).decode()}"
        )
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
        ignores_range = "Range" in headers and response.status != 206
        body = b"" if ignores_range else response.read(MAX_RESPONSE_BYTES)
        if response.length and not ignores_range:
            raise ConnectionError(0, "the response is truncated or too large")
        return Response(response.status, response.headers, body)


def read_cache(key: str) -> bytes | None:
    path = _get_cache_path(key)
    with suppress(FileNotFoundError):
        if not _is_expired(path):
            return path.read_bytes()
    return None


def write_cache(key: str, data: bytes) -> None:
    path = _get_cache_path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, data)


def prune_cache() -> None:
    for path in _get_cache_directory().glob("??/" + "[0-9a-f]" * 64):
        with suppress(FileNotFoundError):
            if _is_expired(path):
                path.unlink()


def _is_expired(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > CACHE_LIFETIME_S


def _get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "agcosplace/imagery")


def _get_cache_path(key: str) -> Path:
    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    return _get_cache_directory() / digest[:2] / digest
