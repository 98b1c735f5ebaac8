"""without_guards.py namespaces|both COMMAND...: runs it with those system calls refused, as a container does."""

import ctypes
import errno
import os
import struct
import sys

from instep.launch.guards.kernel import call, give_up_new_privileges

UNSHARE, LANDLOCK = {"x86_64": 272, "aarch64": 97}[os.uname().machine], 444
program = [(0x20, 0, 0, 0)]
for number in [UNSHARE, LANDLOCK] if sys.argv[1] == "both" else [UNSHARE]:
    program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
program.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
give_up_new_privileges()
call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
os.execv(sys.argv[2], sys.argv[2:])
