"""Single HTTP exchanges: verbatim URLs, redirects, proxies, timeouts and the limits of each host.

All threads of a process share one aiohttp session, which runs on fsspec's event loop.
"""

import asyncio
import atexit
import email.utils
import os
import re
import string
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import quote, urljoin

import aiohttp
from fsspec.asyn import get_loop, sync
from yarl import URL

from egmodel.errors import EgparseError
from pipelines.storage.base import RETRYABLE_STATUS_CODES, SizeValidator

DEFAULT_MAX_REQUESTS_PER_HOST = 6
DEFAULT_TIMEOUT_SECONDS = 60
# Received bytes extend the timeout at this rate, so that it limits slow responses and not large ones.
MIN_BYTES_PER_SECOND = 200_000
MAX_REDIRECTS = 10
REDIRECT_STATUS_CODES = (301, 302, 303, 307, 308)
# A request waits for a `Retry-After` of up to MAX_WAIT_SECONDS. A longer one fails the requests to that
# host without sending them, for up to MAX_SUSPENSION_SECONDS.
MAX_WAIT_SECONDS = 60
MAX_SUSPENSION_SECONDS = 300
# A host is down once this many distinct URLs have failed since its last success. Retries are not counted,
# so that a few broken URLs cannot cause the others to fail.
OUTAGE_FAILURE_COUNT = 40
# A timeout costs much more time than an error response, so it counts as this many failures.
TIMEOUT_FAILURE_WEIGHT = 4

URL_PATTERN = re.compile(r"(?P<origin>https?://[^/?#]+)(?P<target>[^#]*)", re.IGNORECASE)


class HttpError(Exception):
    """An exchange failed. The message omits redirect and proxy URLs, which can contain credentials.

    Attributes:
        status_code: The status of the response, or None if there was no complete response.
        is_retryable: Whether another attempt may succeed.
    """

    def __init__(self, message: str, *, status_code: int | None = None, is_retryable: bool = False) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.is_retryable = is_retryable


@dataclass(frozen=True)
class HttpResponse:
    """A response whose status is below 400. `headers` is case-insensitive."""

    status_code: int
    headers: Mapping[str, str]
    body: bytes


@dataclass
class _HostState:
    """The concurrency limit and the circuit breaker of one origin. Only the event loop accesses it."""

    semaphore: asyncio.Semaphore
    resume_time: float = 0
    failure_weights: dict[URL, int] = field(default_factory=dict)

    @property
    def is_down(self) -> bool:
        return sum(self.failure_weights.values()) >= OUTAGE_FAILURE_COUNT

    def suspend_requests(self, seconds: float) -> None:
        self.resume_time = max(self.resume_time, time.monotonic() + min(seconds, MAX_SUSPENSION_SECONDS))

    async def wait_until_resumed(self, deadline: float) -> None:
        while (delay := self.resume_time - time.monotonic()) > 0:
            if self.is_down:
                raise HttpError("the server is down, so the request was not sent")
            if self.resume_time > deadline:
                raise HttpError(f"the server sent Retry-After, and requests are suspended for {delay:.0f} s")
            await asyncio.sleep(delay)

    def record_failure(
        self, url: URL, message: str, status_code: int | None = None, weight: int = 1
    ) -> HttpError:
        """Count a transient failure, and return its error, which is not retryable during an outage."""
        if not self.is_down:
            self.failure_weights[url] = weight
        return HttpError(message, status_code=status_code, is_retryable=not self.is_down)


def send_request(
    method: str, url: str, headers: dict[str, str], validate_size: SizeValidator | None = None
) -> HttpResponse:
    """Send one request and follow its redirects, without retries.

    Args:
        method: "GET" or "HEAD".
        url: The URL, whose path and query are sent verbatim.
        headers: Request headers. With `Range`, only the response headers are read.
        validate_size: Called with the declared size of the body, and with the size received so far.

    Raises:
        HttpError: The exchange failed, or the status is 400 or higher.
    """
    loop = get_loop()
    return sync(loop, _follow_redirects, loop, method, url, headers, validate_size)


async def _follow_redirects(
    loop: asyncio.AbstractEventLoop,
    method: str,
    url: str,
    headers: dict[str, str],
    validate_size: SizeValidator | None,
) -> HttpResponse:
    # aiohttp's own redirect handling would normalize the URL and bypass the limits of the next host.
    for _ in range(MAX_REDIRECTS + 1):
        response = await _exchange(loop, method, _parse_url(url), headers, validate_size)
        if response.status_code not in REDIRECT_STATUS_CODES or "Location" not in response.headers:
            return response
        url = _resolve_location(url, response.headers["Location"])
    raise HttpError(f"the server redirected more than {MAX_REDIRECTS} times")


async def _exchange(
    loop: asyncio.AbstractEventLoop,
    method: str,
    url: URL,
    headers: dict[str, str],
    validate_size: SizeValidator | None,
) -> HttpResponse:
    host = _get_host_state(loop, url.origin())
    timeout_seconds = _get_setting("EGPARSE_HTTP_TIMEOUT_SECONDS", DEFAULT_TIMEOUT_SECONDS)
    wait_deadline = time.monotonic() + MAX_WAIT_SECONDS
    async with host.semaphore:
        await host.wait_until_resumed(wait_deadline)
        request = _get_session(loop).request(
            method,
            url,
            headers=headers,
            allow_redirects=False,
            proxy=_get_proxy(url),
            timeout=aiohttp.ClientTimeout(total=None, sock_read=timeout_seconds),
        )
        try:
            async with asyncio.timeout(timeout_seconds) as timeout, request as response:
                has_content = method == "GET" and response.status == 200 and "Range" not in headers
                body = await _read_body(response, timeout, validate_size) if has_content else b""
        except TimeoutError:
            message = f"the response exceeded the timeout of {timeout_seconds} s"
            failure = host.record_failure(url, message, weight=TIMEOUT_FAILURE_WEIGHT)
            if host.is_down:
                host.suspend_requests(timeout_seconds)
            raise failure from None
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise HttpError(_describe_error(error)) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise host.record_failure(url, _describe_error(error)) from None

    message = f"the server responded with HTTP status {response.status}"
    if response.status in RETRYABLE_STATUS_CODES:
        host.suspend_requests(_parse_retry_after(response.headers.get("Retry-After", "")))
        raise host.record_failure(url, message, response.status)
    host.failure_weights.clear()
    if response.status >= 400:
        raise HttpError(message, status_code=response.status)
    return HttpResponse(response.status, response.headers, body)


async def _read_body(
    response: aiohttp.ClientResponse, timeout: asyncio.Timeout, validate_size: SizeValidator | None
) -> bytes:
    if validate_size:
        validate_size(response.content_length or 0)
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if validate_size:
            validate_size(len(body))
        if not timeout.expired():
            timeout.reschedule((timeout.when() or 0) + len(data) / MIN_BYTES_PER_SECOND)
    return bytes(body)


def _parse_url(url: str) -> URL:
    """Parse `url`, and percent-encode only what a request line cannot contain. The fragment is dropped."""
    with suppress(ValueError):
        if (match := URL_PATTERN.match(url)) and (origin := URL(match["origin"])).raw_host:
            target = quote(match["target"], safe=string.punctuation, errors="surrogateescape")
            # The query is passed as part of the path, because yarl drops the "?" of an empty query.
            path = target if target.startswith("/") else f"/{target}"
            return URL.build(scheme=origin.scheme, authority=origin.raw_authority, path=path, encoded=True)
    raise HttpError("the URL, or the target of its redirect, is not a valid HTTP URL")


def _resolve_location(url: str, location: str) -> str:
    """Resolve a `Location` header. `urljoin` normalizes paths, so it gets only relative paths."""
    scheme, _, authority_and_target = url.partition("://")
    if URL_PATTERN.match(location):
        return location
    if location.startswith("//"):
        return f"{scheme}:{location}"
    if location.startswith("/"):
        return f"{scheme}://{re.split('[/?#]', authority_and_target)[0]}{location}"
    return urljoin(url, location)


def _parse_retry_after(value: str) -> float:
    """Return the delay in seconds of a `Retry-After` header, or 0 if it is invalid."""
    if value.isdecimal():
        return float(value)
    date = email.utils.parsedate_tz(value)
    return email.utils.mktime_tz(date) - time.time() if date else 0


def _describe_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)  # contains only the host, the port and the cause
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy responded with HTTP status {error.status}"
    return f"the response was incomplete or invalid ({type(error).__name__})"


def _get_proxy(url: URL) -> str | None:
    """Read the proxy variables. aiohttp's `trust_env` would also send `.netrc` passwords to image hosts."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _get_setting(variable_name: str, default: int) -> int:
    value = os.environ.get(variable_name) or str(default)
    if not value.isdecimal() or int(value) < 1:
        raise EgparseError(f"{variable_name} must be a positive integer, got {value!r}.")
    return int(value)


# The next two caches are keyed by the event loop, which is replaced in a forked process.
@cache
def _get_host_state(loop: asyncio.AbstractEventLoop, origin: URL) -> _HostState:
    max_requests = _get_setting("EGPARSE_HTTP_MAX_REQUESTS_PER_HOST", DEFAULT_MAX_REQUESTS_PER_HOST)
    return _HostState(asyncio.Semaphore(max_requests))


@cache
def _get_session(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    # A compressed response can have another ETag and Content-Length than the file.
    headers = {"Accept-Encoding": "identity"}
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)

    @atexit.register
    def close_session() -> None:
        with suppress(TimeoutError):
            sync(loop, session.close, timeout=1)

    return session
