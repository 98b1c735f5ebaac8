"""Starts a job's processes under the first guard that can be had. The supervisor itself stays outside."""

import contextlib
import json
import os
import socket
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep.launch.engines.base import JobSpec
from instep.launch.guards import caches, landlock, mounts, paused_binds, seccomp
from instep.launch.guards.kernel import Unavailable
from instep.launch.guards.paused_writes import PATHS, PausedWrites
from instep.launch.guards.spawning import Forked, Spawn
from instep.probe.sandbox import commands
from instep.records.guarding import Guard, Guarding, Kept
from instep.records.plan import Plan


@dataclass
class Started:
    job: JobSpec
    ids: list[int | None]  # None: its program could not be started
    listener: int | None = None  # readable when a system call waits for `answer`
    writes: PausedWrites | None = None

    def answer(self) -> None:
        assert self.listener is not None
        with contextlib.suppress(OSError):  # the caller was killed meanwhile
            call, result = seccomp.Call.receive(self.listener), None
            with contextlib.suppress(OSError, OverflowError):  # its memory can't be read: Landlock decides alone
                if call.name == "bind":
                    paused_binds.narrow(call, self.job.files)
                elif self.writes:
                    result = self.writes.result(call)
            call.answer(result)


def start(job: JobSpec, spawn: Spawn) -> Started:
    job = replace(job, processes=[each.on_this_node() for each in job.processes])
    project, env = os.path.realpath(job.processes[0].cwd), os.environ | job.processes[0].env
    guarding = Guarding(writable=[str(job.files.root), str(job.temporary)], one_machine=job.one_machine)
    if job.guard:
        if (plan := Plan.load(str(job.files.plan))).layout == "command":
            commands.guards(plan, env["PATH"])
        shared = caches.find(env, project, trackers=job.trackers)
        guarding.writable.extend(shared.writable)
        for folder in shared.kept:
            Kept(folder).announce(job.files)
        job = replace(job, processes=[replace(each, env=each.env | shared.env) for each in job.processes])
    logs = [
        os.open(job.files.log(each.number), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) for each in job.processes
    ]
    if os.uname().sysname != "Linux":
        if job.guard in (None, "none"):
            _announce(job, guarding)
            return Started(job, spawn(job.processes, logs))
        guarding.unavailable.append("both need Linux")
    else:
        for guard in _in_order(job, project):
            try:
                return _in_a_child(job, replace(guarding, guard=guard), project, logs, spawn)
            except Unavailable as reason:
                guarding.unavailable.append(f"{guard}: {reason}")
    replace(guarding, guard=None).write(job.files)
    return Started(job, [])


def _in_order(job: JobSpec, project: str) -> Sequence[Guard]:
    if job.guard != "auto":
        return [job.guard or "none"]
    return ["landlock", "mount"] if mounts.drawback(project) else ["mount", "landlock"]


def _in_a_child(job: JobSpec, guarding: Guarding, project: str, logs: list[int], spawn: Spawn) -> Started:
    """No guard can be left again. The child ends once it has started the processes, which then fall to us."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (child := os.fork()):
        try:
            listener = _enter(job, guarding, project)
            ids = spawn(job.processes, logs)
            socket.send_fds(theirs, [json.dumps(ids).encode()], [] if listener is None else [listener])
        except (Unavailable, OSError) as reason:
            theirs.send(json.dumps(str(reason)).encode())
        except Exception:
            traceback.print_exc()
        finally:
            if not isinstance(sys.exc_info()[1], Forked):
                os._exit(0)
    theirs.close()
    with ours:
        reply, listeners, *_ = socket.recv_fds(ours, 1 << 16, 1)
    os.waitpid(child, 0)
    if not reply:
        raise SystemExit(1)  # some processes may have started
    if isinstance(ids := json.loads(reply), str):
        raise Unavailable(ids)
    writes = PausedWrites(job.files, guarding.writable) if guarding.guard == "landlock" else None
    return Started(job, ids, next(iter(listeners), None), writes)


def _enter(job: JobSpec, guarding: Guarding, project: str) -> int | None:
    paused = ["bind"] * job.one_machine
    if guarding.guard == "mount":
        if not job.one_machine:
            raise Unavailable("the nodes of a job can't share an overlay")
        first = job.processes[0]
        named = [word.rpartition("=")[2] for word in (*first.argv, *(os.environ | first.env).values())]
        guarding = replace(guarding, read_only=mounts.enter(job.files, guarding.writable, [project, *named]))
    elif guarding.guard == "landlock":
        landlock.enter(guarding.writable)
        paused += PATHS
    _announce(job, guarding)
    return seccomp.listen(paused) if paused else None


def _announce(job: JobSpec, guarding: Guarding) -> None:
    if job.guard and guarding.guard != "mount":
        commands.write_file_tools(job.files)
    guarding.write(job.files)
