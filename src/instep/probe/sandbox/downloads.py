"""What a known downloader adds to a folder of the script's choice, such as ./data, is kept for the next training."""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import sys
import threading
from typing import Any

from instep.probe.sandbox.redirect import patch
from instep.records.folders import TrainingFolder
from instep.records.guarding import Kept

_DOWNLOADERS = {
    "torch.hub": ["download_url_to_file"],
    "torchvision.datasets.utils": ["download_url", "download_file_from_google_drive", "download_and_extract_archive"],
    "huggingface_hub.file_download": ["hf_hub_download"],
    "keras.src.utils.file_utils": ["get_file"],
    "tf_keras.src.utils.data_utils": ["get_file"],
}
_PLACE_OF_NEW_PATH = {"open": 0, "os.rename": 1, "os.symlink": 1, "os.link": 1}


class _Downloads:
    def __init__(self, files: TrainingFolder) -> None:
        self._files = files
        self._touched: dict[int, list[Any]] = {}  # for each thread that is downloading

    @functools.cached_property
    def _listening(self) -> bool:
        """Only from the first download on: an audit hook slows everything a little, and can't be removed."""
        sys.addaudithook(self._hear)
        return True

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PLACE_OF_NEW_PATH and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            self._touched.get(threading.get_ident(), []).append(arguments[_PLACE_OF_NEW_PATH[event]])

    def around(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._listening and (thread := threading.get_ident()) in self._touched:
            return call(*args, **kwargs)
        self._touched[thread] = []
        try:
            result = call(*args, **kwargs)
        finally:
            touched = self._touched.pop(thread)
        upper = os.path.realpath(self._files.written)
        for name in {os.fsdecode(name) for name in touched if not isinstance(name, int)}:
            folder, last = os.path.split(os.path.abspath(name).removeprefix(upper))
            path = os.path.join(os.path.realpath(folder), last)
            with contextlib.suppress(OSError):  # a draft that is gone, or a file in a cache
                Kept(path, posix.lstat(upper + path).st_mtime_ns).announce(self._files)
        return result


def install(files: TrainingFolder) -> None:
    downloads = _Downloads(files)
    for module, names in _DOWNLOADERS.items():
        for name in names:
            patch(f"{module}:{name}", downloads.around)
