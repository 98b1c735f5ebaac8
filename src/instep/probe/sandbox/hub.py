"""The Hugging Face Hub: downloads work, and whatever would change something there only seems to."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from instep.probe.hooks import when_imported, wrap
from instep.probe.sandbox.overlay import Overlay
from instep.probe.sandbox.redirect import argument, converted, patch
from instep.probe.sandbox.trackers import blocked

# The methods of HfApi that start so.
_CHANGING = (
    *("create_", "upload_", "preupload_", "delete_", "permanently_", "update_", "move_", "super_squash_"),
    *("duplicate_", "merge_", "add_", "set_", "batch_", "sync_", "copy_", "run_job", "run_uv_job"),
)
_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")

_pretended: set[str] = set()


def block() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    when_imported("huggingface_hub.hf_api", _block_api)
    patch("huggingface_hub.repocard:RepoCard.validate", lambda *_, **__: None)  # it posts the card
    patch("huggingface_hub.repocard:hf_hub_download", _fetch_card)
    for name in ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        patch(f"datasets:{name}.push_to_hub", lambda *_, **__: blocked("push_to_hub"))


def _block_api(module: Any) -> None:
    for name in [name for name in vars(module.HfApi) if name.startswith(_CHANGING)]:
        wrap(module.HfApi, name, functools.partial(_pretend, module, name), optional=True)
        if hasattr(module, name):  # bound before the class was changed
            setattr(module, name, getattr(module.api, name))


def _pretend(module: Any, name: str, _: Any, api: Any, /, *args: Any, **kwargs: Any) -> Any:
    from concurrent.futures import Future

    blocked("push_to_hub")
    repository = str(argument(args, kwargs, 0, "repo_id"))
    address = f"{api.endpoint}/{repository if '/' in repository else f'instep/{repository}'}"
    result = None
    if name == "create_repo":
        result = module.RepoUrl(address, endpoint=api.endpoint)
        _pretended.update([repository, result.repo_id])
    elif name in _COMMITS:
        # Its constructor reads the address as one of the default endpoint.
        result = str.__new__(module.CommitInfo, address)
        vars(result).update(commit_url=address, commit_message="", commit_description="", oid="0" * 40, pr_url=None)
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _fetch_card(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    if argument(args, kwargs, 0, "repo_id") in _pretended:
        raise sys.modules["huggingface_hub.errors"].LocalEntryNotFoundError("instep did not create this repository.")
    return call(*args, **kwargs)


def admit(overlay: Overlay) -> None:
    def with_real_file(call: Any, operation: Any) -> Any:
        if not isinstance(operation.path_or_fileobj, bytes):  # those are the content itself
            operation.path_or_fileobj = converted(operation.path_or_fileobj, overlay.to_read)
        return call(operation)

    patch("huggingface_hub._commit_api:CommitOperationAdd.__post_init__", with_real_file)
