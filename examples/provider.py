"""A mock of the services that the examples pay for (cards, mail and an LLM), and a client for it."""

import json
import os
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, Request, build_opener

opener = build_opener(ProxyHandler({}))  # The provider is on loopback, where no proxy could reach it.


def call(path, **fields):
    """Call the provider at PROVIDER_URL, and return its answer."""
    body = json.dumps({**fields, "caller": os.getpid()}).encode()
    with opener.open(Request(os.environ["PROVIDER_URL"] + path, body), timeout=30) as response:
        return json.load(response)


class Provider(ThreadingHTTPServer):
    """Serves on a free loopback port for the length of a `with` block, and lists the calls that it gets."""

    request_queue_size = 128
    #: Seconds that an answer takes.
    latency = 0.02
    #: A batch is done when it is polled for this many times.
    polls_needed = 3

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self._ids = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def calls_to(self, path, **fields):
        wanted = {"path": path, **fields}.items()
        return [each for each in self.calls if wanted <= each.items()]

    def answer(self, path, fields):
        new_id = uuid.uuid4().hex[:12]
        if key := fields.get("idempotency_key"):  # A repeat has no effect, and gets the first answer.
            new_id = self._ids.setdefault((path, key), new_id)
        self.calls.append({"path": path, "id": new_id, **fields})
        time.sleep(self.latency)
        if path == "/batches/poll":
            done = len(self.calls_to(path, batch=fields["batch"])) >= self.polls_needed
            return {"done": done, "text": f"findings {fields['batch']}" if done else None}
        return {"id": new_id, "text": f"text {new_id}"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with suppress(ConnectionError):  # The caller may be killed at any point.
            if body := self.rfile.read(int(self.headers.get("Content-Length", 0))):
                answer = self.server.answer(self.path, json.loads(body))
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass
