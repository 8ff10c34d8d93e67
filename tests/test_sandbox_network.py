"""A job in the sandbox reaches its own processes, downloads each thing once, and sends nothing."""

import select
import socket
import sys
import tempfile

import pytest
import trustme

from compile_cookbook.sandbox.downloads import Request, is_download
from sandboxed import CONTAINED, build_program, needs_namespaces, sandbox_on
from servers import CONTENT, serving

pytestmark = needs_namespaces


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with sandbox_on("landlock") as run:
        yield run


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch):
    authority = trustme.CA() if request.param == "https" else None
    if authority:
        authority.cert_pem.write_to_path(tmp_path / "trusted.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "trusted.pem"))
    with serving(authority) as server:
        yield server


def python(run, source, *arguments):
    found = run(sys.executable, "-c", source, *arguments)
    assert found.status == 0, found.output
    return found.output


CLIENTS = """
import asyncio, io, sys, urllib.request
import aiohttp, httpx2, requests
url = sys.argv[1]

async def with_aiohttp():
    async with aiohttp.ClientSession() as session:
        await session.post(f"{url}/log", json={"loss": 1})
        return await (await session.get(f"{url}/aiohttp")).read()

urllib.request.urlopen(f"{url}/runs/create", b"")
requests.put(f"{url}/bucket/last.ckpt", io.BytesIO(bytes(30_000_000))).raise_for_status()
requests.post(f"{url}/stream", iter([b"in", b"chunks"])).raise_for_status()
httpx2.delete(f"{url}/bucket/old.ckpt")
assert requests.get(f"{url}/bot-secret/sendMessage?text=loss").status_code == 403
bodies = [urllib.request.urlopen(f"{url}/moved").read(), requests.get(f"{url}/unsized").content]
bodies += [httpx2.get(f"{url}/weights.bin?dl=1").content, asyncio.run(with_aiohttp())]
print(*map(len, bodies), requests.head(f"{url}/head").headers["content-length"])
"""


def test_uploads_are_stopped_and_each_download_is_fetched_once(run, server):
    for _ in range(2):
        assert python(run, CLIENTS, server.url).split() == [str(len(CONTENT))] * 5
    paths = ["/moved", "/blob?signature=a%2Fb~%7E", "/unsized", "/weights.bin?dl=1", "/aiohttp"]
    assert server.seen == [*(f"GET {path}" for path in paths), "HEAD /head"]
    network, host = run.sandbox.network(), server.url.partition("//")[2]
    assert network.stopped == [f"{verb} to {host}" for verb in ("POST", "PUT", "DELETE", "GET")]
    assert network.downloaded_from == [host]


def test_another_program(run, server):
    line = f"curl -fsS -T {__file__} {server.url}/up -o reply && curl -fsS {server.url}/a | wc -c"
    assert run("sh", "-c", line).output == f"{len(CONTENT)}\n"
    assert server.seen == ["GET /a"]


def test_a_download_that_breaks_off_is_an_error_and_is_tried_again(run, server):
    for _ in range(2):
        assert run("curl", "-fsS", f"{server.url}/cut", "-o", "file").status != 0
    assert server.seen == ["GET /cut"] * 2


def test_a_server_that_is_not_trusted_stays_untrusted(run):
    with serving(trustme.CA()) as server:
        assert run("curl", "-fsS", f"{server.url}/a").status != 0
    assert server.seen == [] and "SSLError" in run.sandbox.network().stopped[0]


def test_the_users_own_proxy_is_used_for_downloads(run, monkeypatch):
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        fetch = "curl -fsS -d x http://hub.invalid/up; curl -fsS http://hub.invalid/a | wc -c"
        assert run("sh", "-c", fetch).output == f"{{}}{len(CONTENT)}\n"
        tunnel = f"curl -fsS --proxy {proxy.url} -d x https://hub.invalid/up"
        assert run(*tunnel.split()).output == "{}"
    assert proxy.seen == ["GET http://hub.invalid/a"]


OTHER_PROTOCOLS = """
import socket, sys
from contextlib import suppress
tcp, udp = (("127.0.0.1", int(port)) for port in sys.argv[1:3])
with suppress(OSError), socket.create_connection(tcp) as client:
    client.sendall(b"*1\\r\\n$8\\r\\nFLUSHALL\\r\\n"), client.recv(1)
with socket.socket(type=socket.SOCK_DGRAM) as client:
    client.sendto(b"loss:1|g", udp), client.sendmsg([b"loss:1|g"], [], 0, udp)
    client.connect(udp)
    print(client.getsockname()[0])
    with suppress(OSError):
        client.send(b"loss:1|g")
with suppress(OSError), socket.socket(socket.AF_UNIX) as client:
    client.connect("database.sock")
"""
STATIC_CLIENT = """
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **port) {
  struct sockaddr_in to = {AF_INET, htons(atoi(port[1])), {htonl(INADDR_LOOPBACK)}};
  int client = socket(AF_INET, SOCK_STREAM, 0);
  if (client < 0 || connect(client, (void *)&to, sizeof to)) return perror("dial"), 1;
}
"""


def test_no_other_protocol_gets_out(run, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as local,
    ):
        udp.bind(("127.0.0.1", 0)), local.bind("database.sock"), local.listen()
        ports = [one.getsockname()[1] for one in (tcp, udp)]
        assert python(run, OTHER_PROTOCOLS, *ports) == "127.0.0.1\n"
        assert run(build_program(tmp_path, STATIC_CLIENT, "-static"), ports[0]).status == 1
        assert select.select([tcp, udp, local], [], [], 0)[0] == []
    stopped = " ".join(run.sandbox.network().stopped)
    assert all(word in stopped for word in [*map(str, ports), "database.sock", "bypassed"])


PEERS = """
import socket, subprocess, sys
with socket.socket() as server:
    server.bind(("127.0.0.1", 0))
    address = server.getsockname()
    assert socket.socket().connect_ex(address), "Nobody listens there yet."
    server.listen()
    client = f"import socket; socket.create_connection({address}).send(b'hello')"
    subprocess.run([sys.executable, "-c", client], check=True)
    print(server.accept()[0].recv(5))
"""


def test_the_jobs_own_processes_reach_each_other(run):
    assert python(run, PEERS) == "b'hello'\n"
    assert run.sandbox.network().stopped == []


def test_allow_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "online")
    with serving() as server:
        line = f"curl -s --noproxy '*' -d x {server.url}/log -o reply; echo $WANDB_MODE"
        for allow_network, mode, seen in [(False, "disabled", []), (True, "online", ["POST /log"])]:
            with sandbox_on("overlay", allow_network=allow_network) as run:
                assert (run("sh", "-c", line).output.strip(), server.seen) == (mode, seen)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("method", "url", "address", "expected"),
    [
        ("GET", "https://huggingface.co/api/models/a/tree/main?recursive=true", "192.0.2.1", True),
        ("POST", "https://huggingface.co/api/datasets/a/b/paths-info/main", "192.0.2.1", True),
        ("POST", "https://huggingface.co/api/models/a/commit/main", "192.0.2.1", False),
        ("POST", "https://huggingface.co/api/models/a/commit/x/paths-info/y", "192.0.2.1", False),
        ("GET", "https://example.org/api/chat.postMessage?text=loss", "192.0.2.1", False),
        ("GET", "https://example.org/a.bin?X-Amz-Signature=1&Expires=2", "192.0.2.1", True),
        ("GET", "https://example.org/log.php?loss=1", "192.0.2.1", False),
        ("GET", "http://169.254.169.254/latest/meta-data/", "192.0.2.1", False),
        ("GET", "http://metadata.google.internal/computeMetadata/v1", "192.0.2.1", False),
        ("GET", "http://alias.invalid/", "169.254.169.254", False),
    ],
)
def test_what_counts_as_a_download(method, url, address, expected, monkeypatch):
    """This opens no socket."""
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    assert is_download(Request(method, url, {}, b"", address, False), set()) is expected


def test_a_request_that_a_process_repeats_gets_a_new_answer_each_time(run, server):
    poll = "import requests, sys; [requests.get(sys.argv[1]) for _ in range(3)]"
    for _ in range(2):
        python(run, poll, f"{server.url}/next_batch")
    assert server.seen == ["GET /next_batch"] * 3


@pytest.mark.parametrize("machine", CONTAINED)
def test_a_socket_keeps_the_path_that_the_job_gave_it(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tempfile.TemporaryDirectory() as folder, sandbox_on(machine) as run:
        bind = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.bind(sys.argv[1]); "
        assert python(run, bind + "print(s.getsockname())", f"{folder}/s") == f"{folder}/s\n"


def test_a_run_is_repeated_if_the_overlay_hides_a_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('service.sock')"
    with socket.socket(socket.AF_UNIX) as service, sandbox_on("overlay", allow_network=True) as run:
        service.bind("service.sock"), service.listen()
        first, second = (run(sys.executable, "-c", connect) for _ in range(2))
    assert first.written is None and second.status == 0, second.output
