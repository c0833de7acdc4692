"""moto's S3 server on loopback, behind a relay that can cut the connection at a chosen request."""

import re
import socket
import sys
import threading
from contextlib import contextmanager, suppress

from tests.distributed.processes import started

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def server(folder):
    """Yields its port."""
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    with started(command, folder / "moto.log", **environment(0)) as moto:
        moto.await_line("Press CTRL+C")
        yield int(re.search(r"http://127.0.0.1:(\d+)", moto.output)[1])


class Relay:
    """moto keeps its objects in memory, so it is this that goes away and comes back."""

    def __init__(self, target):
        self._target, self._open = target, []
        self._trap = None
        self.port = 0
        self.come_back()

    def come_back(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._open.append(listener)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def go_away(self):
        while self._open:
            with suppress(OSError), self._open.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def spring(self, pattern, action):
        """Call `action` at the first request that matches, and drop that. Unlike S3, moto would keep a part."""
        self._trap = re.compile(pattern), action

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, upstream = listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                self._open += [client, upstream]
                for pair in ((client, upstream), (upstream, client)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if (trap := self._trap) and trap[0].match(data):
                    self._trap = None
                    trap[1]()
                    break
                sink.sendall(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
