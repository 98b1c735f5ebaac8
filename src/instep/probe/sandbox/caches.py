"""Downloads and compiled code, which a training may keep for the next one."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import Any

from instep.probe.hooks import when_imported, wrap
from instep.probe.sandbox.overlay import Overlay
from instep.probe.sandbox.redirect import patch, replacing
from instep.records.plan import Plan

# Only folders that hold nothing else: scripts keep checkpoints elsewhere in ~/.cache, and beside HF_HOME's caches.
_UNDER = {
    ("TORCH_HOME", "{cache}/torch"): ["hub", "kernels", "sentence_transformers"],
    ("HF_HOME", "{cache}/huggingface"): ["hub", "datasets", "modules", "xet", "assets", "metrics", "evaluate"],
    ("KERAS_HOME", "~/.keras"): ["datasets", "models"],
    ("TRITON_HOME", "~"): [".triton"],
}
_WHOLE = {
    "HF_HUB_CACHE": "",
    "HF_DATASETS_CACHE": "",
    "HF_MODULES_CACHE": "",
    "TRITON_CACHE_DIR": "",
    "TORCHINDUCTOR_CACHE_DIR": "",
    "NUMBA_CACHE_DIR": "{cache}/numba",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "CUDA_CACHE_PATH": "~/.nv",
    "TFDS_DATA_DIR": "~/tensorflow_datasets",
    "KAGGLEHUB_CACHE": "{cache}/kagglehub",
    "SCIKIT_LEARN_DATA": "~/scikit_learn_data",
    "NLTK_DATA": "~/nltk_data",
    "TIKTOKEN_CACHE_DIR": "",
    "MPLCONFIGDIR": "{cache}/matplotlib",
}
_DOWNLOADERS = {
    "torch.hub": ["download_url_to_file"],
    "torchvision.datasets.utils": ["download_url", "download_file_from_google_drive", "download_and_extract_archive"],
    "huggingface_hub.file_download": ["hf_hub_download"],
    "keras.src.utils.file_utils": ["get_file"],
    "tf_keras.src.utils.data_utils": ["get_file"],
}


def share_compiled_code(plan: Plan) -> None:
    """torch.compile keeps its cache under TMPDIR, and the training's own is new every time."""
    if plan.temporary:
        shared = os.path.join(os.path.dirname(plan.temporary), f"instep-torchinductor-{os.getuid()}")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", shared)


def folders() -> list[str]:
    def chosen(variable: str, default: str) -> str:
        cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        return os.path.expanduser(os.environ.get(variable) or default.replace("{cache}", cache))

    found = [os.path.join(chosen(*home), name) for home, names in _UNDER.items() for name in names]
    found += [chosen(variable, default) for variable, default in _WHOLE.items()]
    return [folder for folder in found if folder and not _holds_the_project(folder)]


def _holds_the_project(folder: str) -> bool:
    return (os.getcwd() + "/").startswith(os.path.realpath(folder).rstrip("/") + "/")


def keep_downloads(overlay: Overlay) -> None:
    """What a known downloader adds to a folder of the script's choice, such as ./data, is added for real."""

    def download(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) in overlay.created:
            return call(*args, **kwargs)
        overlay.created[thread] = []
        try:
            result = call(*args, **kwargs)
        finally:
            created = overlay.created.pop(thread)
        for path in created:
            with contextlib.suppress(OSError):  # a folder that can't be written only costs another download
                overlay.publish(path)
        return result

    def watch(names: list[str], module: Any) -> None:
        for name in names:
            wrap(module, name, download)

    def admit(name: str, module: Any) -> None:
        # The script may have set the cache's variable after this process started.
        folder = str(getattr(module, name, ""))
        if folder and not _holds_the_project(folder):
            overlay.let_through(folder)

    for module, names in _DOWNLOADERS.items():
        when_imported(module, functools.partial(watch, names))
    real_file = replacing(0, "incomplete_path", lambda path, *_: Path(overlay.to_change(path)))
    patch("huggingface_hub.file_download:xet_get", real_file)  # it writes in compiled code
    when_imported("huggingface_hub.constants", functools.partial(admit, "HF_HUB_CACHE"))
    when_imported("datasets.config", functools.partial(admit, "HF_DATASETS_CACHE"))
