"""Keeps the servers of a training on one machine from listening on other interfaces."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable
from typing import Any

from instep.probe.sandbox.redirect import patch, replacing
from instep.records.folders import TrainingFolder, write_whole

_LOOPBACK = "127.0.0.1"
_LEADING = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")


def install(files: TrainingFolder) -> None:
    def announce(server: Any) -> Any:
        _announce(files, [address for job in server.cluster.job for address in job.tasks.values()])
        return server

    patch("torch.distributed:TCPStore.__init__", _store)
    enabling = replacing(1, "server_def", lambda server, *_: announce(server))
    patch("tensorflow.python.eager.context:Context.enable_collective_ops", enabling)
    patch("tensorflow.python.training.server_lib:_make_server_def", lambda call, *a, **k: announce(call(*a, **k)))


def _announce(files: TrainingFolder, addresses: Iterable[str]) -> None:
    """TensorFlow can't be told where to listen. The supervisor narrows its `bind` to the ports that are named here."""
    for host, _, port in (address.rpartition(":") for address in addresses):
        with contextlib.suppress(OSError, ValueError):
            if socket.gethostbyname(host) == _LOOPBACK:
                write_whole(files.message("loopback", int(port)), "true")


def _store(call: Any, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch's store listens on every interface, whatever its host, unless it is handed a socket."""
    given = {**dict(zip((*_LEADING, "master_listen_fd", "use_libuv"), args, strict=False)), **kwargs}
    if _is_this_machine(given.get("host_name")):
        given["host_name"] = _LOOPBACK
    if given.get("is_master") and given.get("master_listen_fd") is None:
        # A port that is taken is torch's matter: it may hold it itself, for another store.
        with contextlib.suppress(OSError, KeyError, TypeError, OverflowError):
            listener = socket.create_server((_LOOPBACK, given["port"]), backlog=socket.SOMAXCONN)
            given |= {"port": listener.getsockname()[1], "master_listen_fd": listener.detach()}
    try:
        return call(store, **given)
    except NotImplementedError:  # in torch 2.4, only the older server takes a socket
        return call(store, **{**given, "use_libuv": False})


def _is_this_machine(host: Any) -> bool:
    if host in ("localhost", "::1", "0.0.0.0", os.uname().nodename):
        return True
    with contextlib.suppress(OSError, TypeError, UnicodeError), socket.socket() as probe:
        probe.bind((host, 0))
        return True
    return False
