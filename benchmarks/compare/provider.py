"""A mock of a paid API, on the loopback interface. A call is paid for as soon as it arrives."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import TCPServer, ThreadingMixIn

from .peers.job import REPORT


@dataclass
class Call:
    worker: str
    number: int
    began: float
    ended: float | None = None


class Provider(ThreadingMixIn, HTTPServer):
    """Answers each call after `seconds`. The first call with the number `hold` also waits for `release`."""

    daemon_threads = True
    # HTTPServer's own would look the host's name up.
    server_bind = TCPServer.server_bind

    def __init__(self, seconds, hold=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.seconds, self._hold = seconds, hold
        self.calls = []
        self.held = None
        self.release = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.release.set()
        self.shutdown()
        self.server_close()

    def serve(self, worker, number):
        self.calls.append(call := Call(worker, number, time.monotonic()))
        if number == self._hold and not self.held:
            self.held = call
            self.release.wait()
        if self.seconds and number != REPORT:
            time.sleep(self.seconds)
        call.ended = time.monotonic()

    @property
    def reported(self):
        return any(call.number == REPORT for call in self.calls)

    @property
    def paid(self):
        return [call.number for call in self.calls if call.number != REPORT]


class _Handler(BaseHTTPRequestHandler):
    wbufsize = -1

    def do_POST(self):
        _, worker, number = self.path.split("/")
        self.server.serve(worker, int(number))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"an answer")

    def handle(self):
        with suppress(ConnectionError):  # The caller has been killed.
            super().handle()

    def log_message(self, *args):
        pass
