"""Landlock: the kernel refuses every change outside some folders, to this process and all that it starts."""

import contextlib
import os
import struct
from collections.abc import Iterable

from instep.launch.guards.kernel import Unavailable, call, give_up_new_privileges

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def enter(writable: Iterable[str]) -> None:
    try:
        version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError as error:
        raise Unavailable(f"this kernel has no Landlock, or has it turned off ({error.strerror})") from None
    changes = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", changes), 8, 0)
    for folder in ("/dev", "/proc", "/sys", *writable):
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", changes, descriptor), 0)
            os.close(descriptor)
    give_up_new_privileges()
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
