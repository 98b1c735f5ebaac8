"""An allocation whose ranks are forked from a process that has already imported torch.

They are real processes running the real script and probe; only the import, most of a small check's cost, is shared.
"""

import atexit
import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile

from instep.engines import supervisor
from instep.engines.base import Slot, describe_job
from instep.engines.local import LocalAllocation
from instep.setups import Devices


@contextlib.contextmanager
def warm_allocation(ranks=4, imports=""):
    """`imports` is code to run in place of importing torch."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        env = {**os.environ, "OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE", "PYTHONHASHSEED": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-P", __file__, address, imports], env=env, **pipes) as server:
            assert server.stdout.readline() == b"ready\n"
            allocation = LocalAllocation(Devices("cpu", "gloo", ("test",)), [Slot(0, "127.0.0.1", None, 1)] * ranks)
            allocation.start = lambda *job: _Job(address, describe_job(*job))
            yield allocation


class _Job:
    def __init__(self, address, job):
        self._lifeline = socket.socket(socket.AF_UNIX)
        self._lifeline.connect(address)
        self._lifeline.sendall(json.dumps(job).encode() + b"\n")

    def verify(self):
        pass

    def stop(self):
        if self._lifeline.fileno() >= 0:
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(1)
            self._lifeline.close()


class _Forked:
    def __init__(self, process):
        self.pid = os.fork()
        if self.pid == 0:
            os._exit(_run_script(process))

    def poll(self):
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None


def _run_script(process):
    log = os.open(process["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(process["cwd"])
    os.environ.update(process["env"])
    if torch := sys.modules.get("torch"):  # it read the variable when it was imported
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    tempfile.tempdir = None
    sys.argv = process["argv"][1:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    for name in [name for name in sys.modules if name.partition(".")[0] == "instep"]:
        del sys.modules[name]
    runpy.run_path(os.environ["PYTHONPATH"].split(os.pathsep)[0] + "/sitecustomize.py", run_name="sitecustomize")
    code = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else bool(stop.code)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return code


def _import_torch():
    sys.modules["tensorflow"] = None  # TensorBoard would import it, where it is installed
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.utils.tensorboard  # noqa: F401


def _serve(address, imports):
    import select

    gc.disable()
    exec(imports) if imports else _import_torch()
    gc.freeze()
    gc.enable()
    supervisor._start = _Forked
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    supervisor.supervise(json.loads(connection.makefile().readline()), connection.fileno())
                    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
