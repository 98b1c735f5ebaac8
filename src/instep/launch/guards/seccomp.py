"""Has the kernel pause chosen system calls of a training until the supervisor has answered them."""

import contextlib
import ctypes
import fcntl
import os
import struct
from collections.abc import Collection
from dataclasses import dataclass

from instep.launch.guards.kernel import call, give_up_new_privileges

_GENERIC = {"seccomp": 277, "bind": 200, "openat": 56, "mkdirat": 34, "unlinkat": 35, "symlinkat": 36, "linkat": 37}
_GENERIC |= {"renameat": 38, "renameat2": 276, "truncate": 45, "fchmodat": 53, "fchownat": 54, "utimensat": 88}
_X86 = {"seccomp": 317, "bind": 49, "openat": 257, "mkdirat": 258, "unlinkat": 263, "symlinkat": 266, "linkat": 265}
_X86 |= {"renameat": 264, "renameat2": 316, "truncate": 76, "fchmodat": 268, "fchownat": 260, "utimensat": 280}
_X86 |= {"open": 2, "creat": 85, "mkdir": 83, "unlink": 87, "rmdir": 84, "symlink": 88, "link": 86, "rename": 82}
_X86 |= {"chmod": 90, "chown": 92, "lchown": 94}
_MACHINES = {"x86_64": (0xC000003E, _X86), "aarch64": (0xC00000B7, _GENERIC)}
_ARCHITECTURE, _NUMBERS = _MACHINES.get(os.uname().machine, (0, {}))
_NAMES = {number: name for name, number in _NUMBERS.items()}

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PLACE_OF_FLAGS = {"open": 1, "openat": 2}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER, _ONLY_KILL_INTERRUPTS = 1, 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = 1
_LONGEST_PATH = 4096


def listen(names: Collection[str]) -> int | None:
    """Filters this process and all that it starts. None where the kernel can't, or someone listens already."""
    # Before 5.5 a paused call could not be told to go on.
    if not _NUMBERS or tuple(map(int, os.uname().release.split(".")[:2])) < (5, 5):
        return None
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), allow, (_LOAD, 0, 0, 0)]
    for name in sorted(_NUMBERS.keys() & set(names)):
        answer = [notify]
        if name in _PLACE_OF_FLAGS:  # reads are never paused
            answer = [(_LOAD, 0, 0, 16 + 8 * _PLACE_OF_FLAGS[name]), (_IF_ANY_BIT, 0, 1, WRITING), notify, allow]
        program += [(_IF_EQUAL, 0, len(answer), _NUMBERS[name]), *answer]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    give_up_new_privileges()
    for flags in (_NEW_LISTENER | _ONLY_KILL_INTERRUPTS, _NEW_LISTENER):
        with contextlib.suppress(OSError):
            return call("syscall", _NUMBERS["seccomp"], _SET_FILTER, flags, described)
    return None


@dataclass(frozen=True)
class Call:
    """A system call that waits for its answer."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> "Call":
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
        identity, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
        return cls(listener, identity, thread, _NAMES[number], tuple(arguments))

    def read(self, address: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, content: bytes) -> None:
        with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), content, address)

    def text(self, place: int) -> str:
        return os.fsdecode(self.read(self.arguments[place], _LONGEST_PATH).partition(b"\0")[0])

    def lend(self, descriptor: int, flags: int) -> int:
        """Opens the same file in the calling process, and returns its number there."""
        request = bytearray(struct.pack("Q4I", self.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        return int(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request))

    def answer(self, result: int | None) -> None:
        """None lets the kernel make the call. A negative result is an error's number."""
        value, error = max(result or 0, 0), min(result or 0, 0)
        fcntl.ioctl(
            self.listener, _SEND, bytearray(struct.pack("QqiI", self.id, value, error, _CONTINUE * (result is None)))
        )
