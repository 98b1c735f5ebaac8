"""Where each client of an object store is intercepted."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from instep.probe.hooks import when_imported
from instep.probe.sandbox.object_stores import programs
from instep.probe.sandbox.object_stores.held import only_reads
from instep.probe.sandbox.redirect import patch, replacing
from instep.records.plan import Plan

# A library's module, and ours that is loaded with it.
_LIBRARIES = {
    "botocore.client": "s3",
    "aiobotocore.client": "s3",
    "awscli.botocore.client": "s3",
    "fsspec.spec": "fsspec",
    "google.cloud.storage": "google",
    "pyarrow.fs": "arrow",
    "tensorflow.python.lib.io._pywrap_file_io": "tensorflow",
}
_AZURE_READS = r"[?&]comp=(userdelegationkey|query)\b"


def hold_back(plan: Plan) -> None:
    for library, ours in _LIBRARIES.items():
        when_imported(library, functools.partial(_load, ours))
    patch("boto3.s3.transfer:_should_use_crt", lambda *_, **__: False)  # that client is compiled
    patch("gcsfs.core:GCSFileSystem._request", _gcsfs)
    for service in ("blob", "filedatalake", "fileshare"):
        patch(f"azure.storage.{service}._shared.policies:StorageHeadersPolicy.on_request", _azure)
    patch("subprocess:Popen.__init__", replacing(1, "args", lambda words, *_: programs.guarded(plan, words)))


def _load(ours: str, library: Any) -> None:
    importlib.import_module(f"{__package__}.{ours}").install(library)


def _gcsfs(call: Any, system: Any, method: str, path: str, /, *args: Any, **kwargs: Any) -> Any:
    only_reads(method, system._format_path(path, args))
    return call(system, method, path, *args, **kwargs)


def _azure(call: Any, policy: Any, request: Any) -> Any:
    if not re.search(_AZURE_READS, request.http_request.url):
        only_reads(request.http_request.method, request.http_request.url)
    return call(policy, request)
