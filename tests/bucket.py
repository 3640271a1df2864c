"""An S3 server on loopback (moto), which can be slow or unreliable and counts what it serves."""

import logging
import math
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


@dataclass
class Call:
    """A request, as `Server.log` records it and `Server.fail` chooses it."""

    method: str
    path: str
    """`/bucket/key`. For a listing, the prefix stands in for the key."""
    query: dict
    headers: dict
    size: int
    """Of the request's body."""
    outcome: int | str | None = None
    """The status, "lost" or "hang up"."""

    @property
    def is_listing(self):
        return "list-type" in self.query

    @property
    def is_write(self):
        return self.method in ("PUT", "POST", "DELETE")


@dataclass
class Fault:
    when: Callable[[Call], bool]
    how: int | str
    times: float
    until: float
    hits: int = 0


class Server:
    """Set `latency` (seconds a request), `failure_rate` or `refuses`, or call `fail`, at any time."""

    def __init__(self, app, latency, failure_rate):
        self.app, self.latency, self.failure_rate = app, latency, failure_rate
        self.refuses = lambda method, path: False
        self.faults = []
        self.environment = {}
        self.url = None
        self._random, self._lock = random.Random(0), threading.Lock()
        self.reset_counts()

    def reset_counts(self):
        self.requests, self.log, self.failures, self.bytes_sent, self.bytes_received = [], [], 0, 0, 0

    def fail(self, when=lambda call: True, how=500, times=math.inf, seconds=math.inf):
        """Fails the next `times` requests that `when` chooses, for at most `seconds`. `faults.clear()` ends it.

        `how` is 403, 500 or 503; "hang up", which closes the connection; or "lost", which does so after the
        request has taken effect. The `Fault` that is returned counts its `hits`.
        """
        self.faults.append(fault := Fault(when, how, times, time.monotonic() + seconds))
        return fault

    def outage(self, seconds, how="hang up"):
        return self.fail(how=how, seconds=seconds)

    def new_bucket(self):
        from torchtitan_packing.storage import filesystem_of

        url = f"s3://test-{uuid.uuid4().hex[:8]}"
        filesystem, path = filesystem_of(url)
        filesystem.mkdir(path)
        return url

    def _fault_of(self, call):
        for fault in self.faults:
            if fault.hits < fault.times and time.monotonic() < fault.until and fault.when(call):
                fault.hits += 1
                return fault.how
        return None

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        size = request.headers.get("X-Amz-Decoded-Content-Length") or request.content_length or 0
        call = Call(method, request.path, request.args.to_dict(), dict(request.headers), int(size))
        if call.is_listing:
            call.path = f"{call.path.rstrip('/')}/{call.query.get('prefix', '')}"
        time.sleep(self.latency)
        with self._lock:  # moto's store is not made for several threads
            self.requests.append((method, path))
            self.log.append(call)
            self.bytes_received += request.content_length or 0
            how = 403 if self.refuses(method, path) else self._fault_of(call)
            if how not in (None, "lost"):
                request.get_data()
                status = how if how in _CODES else 500
                response = Response(f"<Error><Code>{_CODES[status]}</Code></Error>", status)
            elif not how and self._random.random() < self.failure_rate:
                request.get_data()
                self.failures += 1
                response = Response(_SLOW_DOWN, 503)
            else:
                response = Response.from_app(self.app, environ, buffered=True)
                self.bytes_sent += len(response.get_data())
            call.outcome = how or response.status_code
        if how in ("lost", "hang up"):
            with suppress(OSError):  # The client may have been killed.
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return response(environ, start_response)


def use(environment):
    """Points a process at the server that did not inherit its variables, such as a fork server's child."""
    os.environ.update(environment)


@contextmanager
def s3_server(latency=0.0, failure_rate=0.0, retry_seconds=None):
    """Gives a `Server` with one bucket at `url`. In the block, s3fs talks to this server alone.

    With `retry_seconds`, our retries of a request wait that long in all, and botocore makes none of its own.
    """
    from moto.moto_server.werkzeug_app import create_backend_app
    from s3fs import S3FileSystem
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(create_backend_app("s3"), latency, failure_rate)
    http = make_server("127.0.0.1", 0, server, threaded=True)
    server.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{http.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1," + os.environ.get("no_proxy", ""),
    }
    if retry_seconds is not None:
        server.environment |= {
            "TORCHTITAN_PACKING_RETRY_SECONDS": str(retry_seconds),
            "AWS_MAX_ATTEMPTS": "1",
        }
    threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
    try:
        with mock.patch.dict(os.environ, server.environment):
            S3FileSystem.clear_instance_cache()
            server.url = server.new_bucket()
            yield server
    finally:
        S3FileSystem.clear_instance_cache()
        http.shutdown()
