"""Holds TensorFlow's servers to loopback. They listen on every interface, and no option changes that."""

import socket
import struct

from instep.launch.guards.seccomp import Call
from instep.records.folders import TrainingFolder

# By family: where the address lies in its sockaddr, and loopback. gRPC's IPv6 sockets take IPv4 as well.
_LOOPBACK: dict[int, tuple[int, bytes]] = {
    socket.AF_INET: (4, socket.inet_aton("127.0.0.1")),
    socket.AF_INET6: (8, socket.inet_pton(socket.AF_INET6, "::ffff:127.0.0.1")),
}


def narrow(call: Call, files: TrainingFolder) -> None:
    """Only for a port that the probe has named: other programs may rely on their machine's own address."""
    _, pointer, size, *_ = call.arguments
    address = call.read(pointer, min(size & 0xFFFF, 28)).ljust(28, b"\0")
    (family,), (port,) = struct.unpack_from("H", address), struct.unpack_from("!H", address, 2)
    if family in _LOOPBACK and files.message("loopback", port).exists():
        offset, loopback = _LOOPBACK[family]
        if not any(address[offset : offset + len(loopback)]):
            call.write(pointer + offset, loopback)
