"""An engine's HTTP server on loopback, for the length of a `with` block."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

_MOST_SECONDS = 900


@contextlib.contextmanager
def serving(command, environment, log):
    """Yields `post(path, body)`. The server's output is printed at the end, where pytest shows it on a failure."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=_MOST_SECONDS) as response:
            return json.loads(response.read() or "null")

    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
    try:
        for _ in range(_MOST_SECONDS):
            assert server.poll() is None, "the server has ended"
            with contextlib.suppress(OSError):
                send("/health")
                break
            time.sleep(1)
        yield send
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text())
