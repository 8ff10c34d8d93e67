"""Telling a download from a request that sends, and fetching each download once for all runs."""

import ipaddress
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urldefrag, urljoin, urlsplit

import requests

_SECONDS_TO_WAIT = 120  # For a server that has stopped answering.
_CHUNK = 1 << 20
# These describe one connection, and so are not passed on. See RFC 9110, section 7.6.1.
_OF_ONE_CONNECTION = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect", re.IGNORECASE
)
# Requests that differ in one of these headers may get different answers.
_SELECTING = ("range", "accept", "accept-encoding", "cookie", "if-none-match", "if-modified-since")
# The query of a download only chooses a form of the file, or else it is a signed URL.
_CHOOSES_A_FORM = re.compile(r"alt|dl|download|format|generation|raw|ref|rlkey|sequence|v|version")
_SIGNATURE = re.compile(r"(x-amz-|x-goog-)?signature|sig", re.IGNORECASE)
_METADATA_HOSTS = {"metadata.google.internal", "metadata", "fd00:ec2::254", "100.100.100.200"}


@dataclass(frozen=True)
class Request:
    method: str
    url: str
    headers: Mapping[str, str]  # With lower-case names.
    body: bytes
    address: str  # What the job connected to: the server, or the proxy that it is set up to use.
    through_proxy: bool

    @property
    def server(self) -> str:
        """For the report. The rest of a URL may hold a token."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


def is_cloud_metadata(host: str) -> bool:
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_link_local:
            return True
    return host.rstrip(".") in _METADATA_HOSTS


def is_download(request: Request, redirects: set[str]) -> bool:
    """A GET can send too, in its query string, as a chat bot's or a metrics service's does."""
    url = urlsplit(request.url)
    if is_cloud_metadata(url.hostname or "") or is_cloud_metadata(request.address):
        return False
    hub = urlsplit(os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
    is_hub = url.netloc == hub.netloc
    if request.method == "POST":  # The Hub lists the files of a repository in answer to a POST.
        return is_hub and bool(re.match(r"/api/\w+/([^/]+/){1,2}paths-info/", url.path))
    if request.method not in ("GET", "HEAD") or request.body:
        return False
    names_a_file = re.search(r"\.(?!php|cgi|aspx?|jsp|gif)\w+$", url.path)
    keys = [key for key, _ in parse_qsl(url.query, keep_blank_values=True)]
    carries_no_data = all(map(_CHOOSES_A_FORM.fullmatch, keys)) or any(
        map(_SIGNATURE.fullmatch, keys)
    )
    reads_a_bucket = request.headers.get("authorization", "").startswith("AWS4-")
    is_a_file = bool(names_a_file) and carries_no_data
    return not url.query or is_a_file or is_hub or reads_a_bucket or request.url in redirects


class Download:
    """One answer of a server. Any number of ranks can read it while it arrives."""

    def __init__(self, file: Path) -> None:
        self.status, self.headers = 502, list[tuple[str, str]]()
        self.error: str | None = None
        self._file = file
        self.has_started, self._has_ended = threading.Event(), threading.Event()
        file.touch()

    @property
    def is_a_stored_file(self) -> bool:
        """A server gives a stored file a date or a tag, and it gives a computed answer neither."""
        names = {name.lower() for name, _ in self.headers}
        return self.status < 400 and bool(names & {"etag", "last-modified"})

    def fetch(self, request: Request, cancelled: threading.Event) -> None:
        try:
            with _send(request) as response, self._file.open("wb", buffering=0) as file:
                self.status = response.status_code
                headers = response.raw.headers.items()
                self.headers = [
                    pair for pair in headers if not _OF_ONE_CONNECTION.fullmatch(pair[0])
                ]
                self.has_started.set()
                while not cancelled.is_set() and (chunk := response.raw.read1(_CHUNK)):
                    file.write(chunk)
        except Exception as error:  # The job is told, as it would be by a broken connection.
            self.error = getattr(error, "strerror", None) or type(error).__name__
        finally:
            self.has_started.set()
            self._has_ended.set()

    def body(self) -> Iterator[bytes]:
        with self._file.open("rb") as file:
            while True:
                had_ended = self._has_ended.is_set()
                if chunk := file.read(_CHUNK):
                    yield chunk
                elif had_ended:
                    return
                else:
                    time.sleep(0.01)


def _send(request: Request) -> requests.Response:
    headers = {k: v for k, v in request.headers.items() if not _OF_ONE_CONNECTION.fullmatch(k)}
    prepared = requests.Request(request.method, request.url, headers, data=request.body).prepare()
    prepared.url = request.url  # A signed URL must not be normalised.
    bundles = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"))
    return requests.adapters.HTTPAdapter().send(
        prepared,
        stream=True,
        timeout=_SECONDS_TO_WAIT,
        verify=next(filter(None, bundles), True),
        proxies=requests.utils.get_environ_proxies(request.url) if request.through_proxy else {},
    )


class Downloads:
    """The downloads of one check, kept in `folder` until it ends."""

    def __init__(self, folder: Path) -> None:
        self.redirects: set[str] = set()
        self.cancelled = threading.Event()
        self._folder, self._lock = folder, threading.Lock()
        self._known: dict[object, Download] = {}
        self._count = 0
        self._times_asked = Counter[object]()

    def start_run(self) -> None:
        self._times_asked = Counter()

    def get(self, request: Request, process: str) -> Download:
        """Returns once the status and the headers are known. A failed one is tried again.

        A process that repeats a request, to poll or to get its next batch, gets a new answer each
        time. Every other process and every later run gets the same sequence of answers.
        """
        selecting = tuple(map(request.headers.get, _SELECTING))
        is_signed_in = "authorization" in request.headers
        asked = request.method, request.url, request.body, selecting, is_signed_in
        with self._lock:
            first = self._known.get((asked, 1))
            self._times_asked[asked, process] += 1
            key = (
                asked,
                1 if first and first.is_a_stored_file else self._times_asked[asked, process],
            )
            download = self._known.get(key)
            if download is None or (download.has_started.is_set() and _may_recover(download)):
                self._count += 1
                download = self._known[key] = Download(self._folder / str(self._count))
                arguments = request, self.cancelled
                threading.Thread(target=download.fetch, args=arguments, daemon=True).start()
        download.has_started.wait()
        for name, value in download.headers:
            if name.lower() == "location":
                self.redirects.add(urldefrag(urljoin(request.url, value)).url)
        return download

    def errors(self) -> list[str]:
        with self._lock:
            return [download.error for download in self._known.values() if download.error]


def _may_recover(download: Download) -> bool:
    return bool(download.error) or download.status == 429 or download.status >= 500
