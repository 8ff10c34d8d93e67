"""Running a script against the built site in headless Chromium, in a frame of a phone's width."""

import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")

_PAGE = """<!doctype html><iframe style="width:375px;height:700px;border:0"></iframe><script>
const frame = document.querySelector("iframe");
const visit = (url) => new Promise((done) => {
  frame.onload = () => done(frame.contentDocument);
  frame.src = url;
});
const pause = () => new Promise((done) => setTimeout(done, 100));
(async (input) => { SCRIPT })(INPUT).catch(String).then(
  (found) => fetch("/", {method: "POST", body: JSON.stringify(found)}));
</script>"""


def evaluate(site, script, value):
    """`script` is the body of an async function of `input`. It may call `visit` and `pause`."""
    answers = queue.Queue()
    page = _PAGE.replace("SCRIPT", script).replace("INPUT", json.dumps(value))
    (site / "harness.html").write_text(page)

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *arguments):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [CHROMIUM, "--headless", "--no-sandbox", f"--user-data-dir={profile}"]
        command += ["--disable-gpu", "--disable-background-networking", "--hide-scrollbars"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        command.append(f"http://127.0.0.1:{server.server_port}/harness.html")
        with subprocess.Popen(
            command, stderr=subprocess.DEVNULL, start_new_session=True
        ) as browser:
            try:
                return answers.get(timeout=240)
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
