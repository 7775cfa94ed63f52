"""An HTTP proxy for the bucket emulator that fails each kind of storage call."""

import http.client
import json
import re
import threading
import urllib.parse
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = (503, 403, "timeout")
RESTORED_STEP = 4  # its arrays are a separate type, so that both loading and saving meet every fault
OBJECT_TYPES = {
    "lease": r"\.pretrain-l",
    "marker": r"\.unfinished",
    "manifest": r"checkpoint\.json",
    "restored arrays": rf"step-{RESTORED_STEP:08}/arrays",
    "arrays": r"/arrays",
    "checkpoints": r"/checkpoints",
    "progress": r"progress\.json",
    "metrics": r"metrics\.",
    "tensorboard": r"/tensorboard",
    "metadata": r"run\.json|config\.yaml",
    "tokenizer": r"/tokenizer",
    "store": r"store",
    "directory": r"",
}


def classify_request(method, url, headers, body):
    """Return the kind of a storage call: its client, its operation and the type of its object."""
    path, _, query = url.partition("?")
    if method == "DELETE" or "/batch/" in path:
        operation = "delete"
    elif method != "GET":
        operation = "write"
    elif path.rstrip("/").endswith("/o"):
        operation = "list"
    else:
        operation = "read" if "alt=media" in query else "stat"
    # A multipart request has the object's name in its body.
    name = urllib.parse.unquote(url + "".join(re.findall(r'"name": "[^"]*"|DELETE \S+', body[:600].decode("latin-1"))))
    client = "gcsfs" if "gcsfs" in headers.get("User-Agent", "") else "tensorstore"
    object_type = next(key for key, pattern in OBJECT_TYPES.items() if re.search(pattern, name))
    return f"{client} {operation} {object_type}"


class FaultProxy(ThreadingHTTPServer):
    """Forwards requests to `upstream`, and injects each of FAULTS once into each kind of call.

    An outage of a kind of call lasts until the client requests `/restart`, which returns the current outages.

    Attributes:
        fault_counts: The number of faults that each kind of call has received.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream, self.url = upstream.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.fault_counts, self.outages = Counter(), {}
        self.lock, self.upstream_lock = threading.Lock(), threading.Lock()  # the emulator serves one request at a time

    def select_fault(self, kind):
        with self.lock:
            if kind not in self.outages and self.fault_counts[kind] < len(FAULTS):
                self.outages[kind] = FAULTS[self.fault_counts[kind]]
                self.fault_counts[kind] += 1
            return self.outages.get(kind)


class _ProxyHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/restart":
            outages, self.server.outages = self.server.outages, {}
            return self.send_reply(200, [], json.dumps(outages).encode())
        fault = self.server.select_fault(classify_request(self.command, self.path, self.headers, body))
        if fault == "timeout":
            with suppress(ConnectionError):
                self.rfile.read()  # returns when the client closes the connection
            return None
        if fault:
            return self.send_reply(fault, [], b'{"error": {"message": "Injected fault"}}')
        with self.server.upstream_lock, closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            return self.send_reply(response.status, response.getheaders(), response.read())

    do_GET = do_POST = do_PUT = do_DELETE = handle_request

    def send_reply(self, status, headers, content):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("content-length", "connection"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)


@contextmanager
def run_fault_proxy(upstream):
    """Yield a FaultProxy that listens on loopback."""
    with FaultProxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
