"""The server on loopback that gets every connection which a job makes to the outside.

It passes downloads on, and answers an upload itself, so that the job goes on without having sent
it. To see which of the two an HTTPS request is, it poses as the server, with a certificate
authority that exists only during this check, and that only the job is told to trust.
"""

import os
import socket
import ssl
import threading
from contextlib import suppress
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import trustme

from .downloads import Downloads, Request, is_download

_TRUST_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "HTTPLIB2_CA_CERTS",
)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_TLS_HANDSHAKE = b"\x16"
_SECONDS_FOR_FIRST_BYTES = 5  # In some protocols the client waits for the server to speak first.
_LARGEST_KEPT_BODY = 1 << 20


class Gateway(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        folder.mkdir()
        self.downloads = Downloads(folder)
        self.downloaded_from: set[str] = set()
        self.stopped: list[str] = []
        self.destinations = folder  # Where the current run notes what it meant to connect to.
        self._authority, certificate = trustme.CA(), folder / "authority.pem"
        self._authority.cert_pem.write_to_path(certificate)
        self.variables = dict.fromkeys(_TRUST_VARIABLES, str(certificate))
        self.context_for = cache(self._new_context)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def port(self) -> int:
        return self.server_address[1]

    def start_run(self, destinations: Path) -> None:
        self.destinations, self.stopped = destinations, []
        self.downloads.start_run()

    def close(self) -> None:
        self.downloads.cancelled.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A rank is ended wherever it stands, and so its connections break."""

    def _new_context(self, host: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._authority.issue_cert(host).configure_cert(context)

        def choose_by_name(connection: Any, name: str | None, _: object) -> None:
            connection.context = self.context_for(name or host)

        context.sni_callback = choose_by_name
        return context


class _Connection(BaseHTTPRequestHandler):
    """It serves one request, so that the end of the connection can mark the end of the answer."""

    server: Gateway
    protocol_version = "HTTP/1.1"

    def handle(self) -> None:
        self._scheme, self._tunnel_to, self._was_http = "http", "", False
        first = self._first_bytes()
        # Only a process of the job can have left this note, so nobody else is served.
        note = os.readlink(self.server.destinations / str(self.client_address[1]))
        self._address, port, self._process = note.split()
        try:
            self._serve(first, self._address)
        finally:
            if first != b"" and not self._was_http:
                self.server.stopped.append(
                    f"a connection to {self._tunnel_to or self._address}"
                    + ("" if self._tunnel_to else f" port {port}")
                )

    def _first_bytes(self) -> bytes | None:
        """None if the client says nothing. They are empty if it only tested the port."""
        self.connection.settimeout(_SECONDS_FOR_FIRST_BYTES)
        try:
            return self.connection.recv(8, socket.MSG_PEEK)
        except TimeoutError:
            return None
        finally:
            self.connection.settimeout(None)

    def _serve(self, first: bytes | None, host: str) -> None:
        if first and first.startswith(_TLS_HANDSHAKE):
            self._scheme = "https"
            self.request = self.server.context_for(host).wrap_socket(self.request, server_side=True)
            with self.request:
                self.setup()
                self.connection.settimeout(60)
                self.handle_one_request()
                self.finish()
                with suppress(OSError):  # OpenSSL's clients want to be told that this is the end.
                    self.request.settimeout(0.1)
                    self.request.unwrap()
        elif first and first.partition(b" ")[0].decode("latin-1") in (*_METHODS, "CONNECT"):
            self.handle_one_request()

    def do_CONNECT(self) -> None:
        """The job takes the gateway for the proxy that it is set up to use."""
        self._tunnel_to = self.path
        self.send_response_only(200)
        self.end_headers()
        self._serve(self._first_bytes(), urlsplit(f"//{self.path}").hostname or self._address)

    def _read_body(self) -> bytes:
        """An upload is read to its end, or the job would get a broken pipe. Its start is kept."""
        is_chunked, kept = "chunked" in self.headers.get("transfer-encoding", "").lower(), b""
        while True:
            size = self.rfile.readline().partition(b";")[0] if is_chunked else None
            left = total = int(size, 16) if size else int(self.headers.get("content-length", 0))
            while left and (chunk := self.rfile.read(min(left, _LARGEST_KEPT_BODY))):
                left -= len(chunk)
                kept += chunk[: _LARGEST_KEPT_BODY - len(kept)]
            if is_chunked:
                self.rfile.readline()
            if not (is_chunked and total):
                return kept

    def _answer(self) -> None:
        self._was_http, is_whole_url = True, not self.path.startswith("/")
        host = self.headers.get("host") or self._tunnel_to or self._address
        request = Request(
            self.command,
            self.path if is_whole_url else f"{self._scheme}://{host}{self.path}",
            {name.lower(): value for name, value in self.headers.items()},
            self._read_body(),
            self._address,
            through_proxy=is_whole_url or bool(self._tunnel_to),
        )
        if is_download(request, self.server.downloads.redirects):
            return self._pass_on(request)
        self.server.stopped.append(f"{request.method} to {request.server}")
        # A refused GET must not look like the file that it asked for.
        status, body = (403, b"") if request.method in ("GET", "HEAD") else (200, b"{}")
        self._start(
            status, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        )
        self.wfile.write(body)

    def _pass_on(self, request: Request) -> None:
        download = self.server.downloads.get(request, self._process)
        if download.error and not download.headers:
            self.server.stopped.append(f"a download from {request.server} ({download.error})")
            return
        self.server.downloaded_from.add(request.server)
        # With chunks, the job can tell a download that broke off from one that is complete.
        has_body = request.method != "HEAD" and download.status not in (204, 304)
        has_length = any(name.lower() == "content-length" for name, _ in download.headers)
        in_chunks = has_body and not has_length and self.request_version != "HTTP/1.0"
        chunked = [("Transfer-Encoding", "chunked")] if in_chunks else []
        self._start(download.status, download.headers + chunked)
        for chunk in download.body():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk) if in_chunks else chunk)
        if in_chunks and not download.error:
            self.wfile.write(b"0\r\n\r\n")

    def _start(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _answer

    def log_message(self, format: str, *args: Any) -> None:
        """The report says what was stopped."""
