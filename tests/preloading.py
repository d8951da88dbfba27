"""Start Python in a tenth of a second, by forking a process that has imported torch already.

What starts is a real child, with its own pipes, variables, signals and exit code. Tests of what
happens before torch is imported, or as Python ends, use `berth.start_afresh()`.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import io
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import traceback

LIBRARIES = (
    *("torch", "stable_baselines3", "sb3_contrib", "gymnasium.envs.classic_control"),
    *("hydra._internal.hydra", "omegaconf", "psutil", "pydantic.main", "rich.progress"),
    "torch._dynamo",  # which stock SB3's first gradient step loads
)
OF_BERTH = ("berth.cli.train", "berth.training.assemble", "berth.process.child")
# The variables that act only as a process or a library is loaded.
READ_AT_START = ("LD_", "PYTHON", "OMP_", "MKL_", "OPENBLAS_", "LANG", "LC_", "BERTH_PATIENCE")
_SET_CHILD_SUBREAPER = 36
_MOST_FDS = 64
_Popen = subprocess.Popen


class Server:
    """A process that forks on request. What it forks becomes a child of this one."""

    def __init__(self, connection):
        self._connection = connection
        self._turn = threading.Lock()

    @classmethod
    def started(cls, env):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['main']()"]
        process = _Popen(
            [*command, str(theirs.fileno())],
            env=env,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        atexit.register(process.wait)
        atexit.register(ours.close)
        return cls(ours)

    def fork(self, request, fds):
        """Return the new process's id. `fds` are by the number that each is to have there."""
        prctl = ctypes.CDLL(None).prctl
        with self._turn:
            prctl(_SET_CHILD_SUBREAPER, 1)  # so that this process adopts the server's orphan
            try:
                message = pickle.dumps(request | {"numbers": list(fds)})
                socket.send_fds(self._connection, [message], list(fds.values()))
                return int(self._connection.recv(64))
            finally:
                prctl(_SET_CHILD_SUBREAPER, 0)


class Forked(_Popen):
    """A `Popen` of Python that a `Server` starts."""

    def __init__(self, server, arguments, **options):
        self._server = server
        super().__init__(arguments, **options)

    def _execute_child(self, *arguments):
        given = inspect.signature(_Popen._execute_child).bind(self, *arguments).arguments
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        fds = {number: number if fd == -1 else fd for number, fd in enumerate(streams)}
        request = {
            "arguments": list(map(str, given["args"][1:])),
            "cwd": given["cwd"] or os.getcwd(),
            "env": dict(given["env"] or os.environ),
            "new_session": given["start_new_session"],
        }
        self.pid = self._server.fork(request, fds | {fd: fd for fd in given["pass_fds"]})
        self._child_created = True
        ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in ends))


def main():
    connection = socket.socket(fileno=int(sys.argv[1]))
    for name in LIBRARIES:
        importlib.import_module(name)
    for name in OF_BERTH:
        importlib.import_module(name)
    sys.modules["berth.jit.native.calls"].compile_together([])  # which loads LLVM
    # Hydra's parser takes a tenth of a second to learn its grammar.
    parser = sys.modules["hydra.core.override_parser.overrides_parser"].OverridesParser.create()
    parser.parse_overrides(["a.b=1", "c=d/e", "f=1e-3", "g=[h,{i:true}]", "j='k',l", "+m=${n.o}"])
    gc.freeze()
    arguments = _serve(connection)
    try:
        code = _run(arguments)
    except SystemExit as end:
        code = end.code
    except BaseException:
        traceback.print_exc()
        code = 1
    _exit(code)


def _exit(code):
    """End as Python does, but for taking torch apart, which takes a quarter of a second."""
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    for file in [thing for thing in gc.get_objects() if issubclass(type(thing), io.IOBase)]:
        with contextlib.suppress(Exception):
            file.flush()
    os._exit(code or 0)


def _serve(connection):
    """Return only in a forked process, with the arguments that it is to run."""
    while True:
        message, fds, *_ = socket.recv_fds(connection, 2**18, _MOST_FDS)
        if not message:
            os._exit(0)
        ready, says_ready = os.pipe()
        between = os.fork()
        if not between:
            if os.fork():
                os._exit(0)
            connection.close()
            return _become(pickle.loads(message), fds, says_ready)
        for fd in (*fds, says_ready):
            os.close(fd)
        os.waitpid(between, 0)
        connection.send(os.read(ready, 64))
        os.close(ready)


def _become(request, fds, says_ready):
    (os.setsid if request["new_session"] else os.setpgrp)()
    os.write(says_ready, str(os.getpid()).encode())
    spare = max(*fds, *request["numbers"], says_ready) + 1
    for offset, fd in enumerate(fds):
        os.dup2(fd, spare + offset)
    os.closerange(3, spare)
    for offset, number in enumerate(request["numbers"]):
        os.dup2(spare + offset, number)
    os.closerange(spare, spare + len(fds))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        raw = io.FileIO(number, "w" if number else "r", closefd=False)
        buffered = io.BufferedWriter if number else io.BufferedReader
        binary = raw if number and old.write_through else buffered(raw)
        new = io.TextIOWrapper(
            binary, old.encoding, old.errors, None, number == 2, old.write_through
        )
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.modules["tempfile"].tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    sys.path_importer_cache.clear()
    sys.orig_argv = [sys.executable, *request["arguments"]]
    return request["arguments"]


def _run(arguments):
    if not arguments[-1].startswith(("berth env worker", "berth eval worker")):
        _fork_children_too()
    first, second, *rest = [*arguments, ""][: max(2, len(arguments))]
    if first == "-m":
        sys.path[0] = os.getcwd()
        sys.argv[:] = [second, *rest]
        runpy.run_module(second, run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = ["-c", *rest]
        exec(second, {"__name__": "__main__"})  # noqa: S102


def _fork_children_too():
    """Jobs, evaluators and env workers, that is. Probes of the driver start afresh."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():
        ours.close()
        os.setpgrp()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for number in range(3):
            os.dup2(nowhere, number)
        _run(_serve(theirs))
        sys.exit()
    theirs.close()
    server = Server(ours)

    class Popen(_Popen):
        def __new__(cls, arguments, *more, **options):
            is_python = list(arguments[:2]) == [sys.executable, "-c"]
            if is_python and arguments[-1].startswith(("berth job", "berth env", "berth eval")):
                return Forked(server, arguments, **options)
            return super().__new__(cls)

    subprocess.Popen = Popen
