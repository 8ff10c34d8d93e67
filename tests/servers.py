"""A server on loopback that stands for a tracker, a bucket or a model hub."""

import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CONTENT = b"0123456789" * 50_000


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        is_moved, is_cut = self.path.endswith("/moved"), self.path.endswith("/cut")
        self.send_response(302 if is_moved else 200)
        if is_moved:
            self.send_header("Location", "/blob?signature=a%2Fb~%7E")
        if not self.path.endswith("/unsized"):
            self.send_header("Content-Length", str(len(CONTENT) + is_cut))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(CONTENT)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *args):
        pass


@contextmanager
def serving(authority=None):
    """With a trustme authority it speaks HTTPS. `seen` lists the requests that reached it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url = f"https://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
