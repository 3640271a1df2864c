"""A `python` command that starts at once, because it forks a server that has already imported torch.

    python -m tests.preloaded --serve SOCKET
    python -IS tests/preloaded.py SOCKET [-m MODULE | -c CODE | - | SCRIPT] ARGUMENTS

The forked process gets the caller's standard streams, environment and working folder. Signals do not reach it.
"""

import gc
import importlib
import json
import os
import resource
import runpy
import socket
import socketserver
import sys
import traceback

PRELOADED = ["torchtitan_packing.cli.rank", "torch._dynamo", "torch.distributed.run", "datasets", "peft"]
PRELOADED += ["transformers.models.llama.modeling_llama", "transformers.pipelines", "torch.utils.tensorboard"]
MEMORY_LIMIT = 6 * 2**30  # A full-size job that is run by mistake fails, and spares the machine.


def run_as_python(arguments):
    if arguments[0] == "-u":  # torchrun gives this to its ranks.
        arguments = arguments[1:]
    first, *rest = arguments
    sys.path.insert(0, os.getcwd() if first.startswith("-") else os.path.dirname(os.path.abspath(first)))
    sys.argv = rest if first in ("-m", "-c") else arguments
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first in ("-c", "-"):
        exec(rest[0] if first == "-c" else sys.stdin.read(), {"__name__": "__main__"})
    else:
        runpy.run_path(first, run_name="__main__")


class Command(socketserver.StreamRequestHandler):
    def handle(self):
        for number, stream in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(stream, number)
        # The old objects remember what kind of file they had, such as one that can seek.
        sys.stdin = os.fdopen(0, closefd=False)
        sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
        sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        arguments, environment, folder = json.loads(self.rfile.readline())
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        status = 0
        try:
            run_as_python(arguments)
        except SystemExit as end:
            if isinstance(end.code, str):
                print(end.code, file=sys.stderr)
            status = int(bool(end.code))
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        self.wfile.write(bytes([status]))


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 64


def serve(address, announce=lambda: print("listening", flush=True)):
    with Server(address, Command) as server:
        announce()
        for module in PRELOADED:
            importlib.import_module(module)
        # torchrun reads the call stack for its event log, which takes a second with so many modules loaded.
        sys.modules["torch.distributed.elastic.rendezvous.dynamic_rendezvous"].get_method_name = lambda: ""
        gc.freeze()
        server.serve_forever()


def call(address, arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return server.recv(1) != b"\0"


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1] == "--serve" else call(sys.argv[1], sys.argv[2:]))
