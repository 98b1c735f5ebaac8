"""The folders of downloads and compiled code, in which a training's writes are real.

A variable such as HF_HOME may name any folder, so a cache that one names must show that it holds nothing else.
"""

import contextlib
import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch

from instep.launch.guards.kernel import within


@dataclass(frozen=True)
class _Cache:
    places: tuple[str, ...]  # the first whose variable is set counts
    content: tuple[str, ...] = ()  # patterns of what its library keeps there


def _of_hugging_face(name: str, *content: str) -> _Cache:
    places = (f"$HF_{name.upper()}_CACHE", f"$HF_HOME/{name}", f"$XDG_CACHE_HOME/huggingface/{name}")
    return _Cache((*places, f"~/.cache/huggingface/{name}"), content)


_DOWNLOADS = [
    _of_hugging_face("hub", "*--*/snapshots", "*--*/refs", "*--*/blobs", ".locks", "CACHEDIR.TAG", "version*.txt"),
    _of_hugging_face("datasets", "*.lock", "downloads", "*/*/[0-9]*.[0-9]*.[0-9]*"),
    _of_hugging_face("modules", "__init__.py", "__pycache__", "*_modules"),
    _of_hugging_face("xet", "http*___*", "logs"),
    *(_of_hugging_face(name) for name in ("assets", "metrics", "evaluate")),
    _Cache(
        ("$TORCH_HOME/hub", "$XDG_CACHE_HOME/torch/hub", "~/.cache/torch/hub"),
        ("checkpoints", "trusted_list", "*/hubconf.py"),
    ),
    *(_Cache((f"$KERAS_HOME/{name}", f"~/.keras/{name}")) for name in ("datasets", "models")),
    _Cache(("$TFDS_DATA_DIR", "~/tensorflow_datasets"), ("downloads", "*/*/features.json", "*/*/*/features.json")),
    _Cache(("$KAGGLEHUB_CACHE", "~/.cache/kagglehub")),
    _Cache(("$SCIKIT_LEARN_DATA", "~/scikit_learn_data"), ("*.pkz", "openml")),
    _Cache(("$NLTK_DATA", "~/nltk_data"), ("corpora", "tokenizers", "taggers")),
    _Cache(("$TIKTOKEN_CACHE_DIR",), ("[0-9a-f]" * 40,)),
    _Cache(("$MPLCONFIGDIR", "$XDG_CACHE_HOME/matplotlib", "~/.cache/matplotlib"), ("fontlist-*.json",)),
]
_COMPILED = {
    "TORCHINDUCTOR_CACHE_DIR": "",  # by default under TMPDIR, and the training's own is new every time
    "TRITON_CACHE_DIR": "~/.triton",
    "TORCH_EXTENSIONS_DIR": "~/.cache/torch_extensions",
    "CUDA_CACHE_PATH": "~/.nv",
    "NUMBA_CACHE_DIR": "",  # by default beside the source
}
_OF_TRACKERS = ["wandb", "~/.cache/wandb", "~/.local/share/wandb", "~/.clearml"]


@dataclass
class Caches:
    writable: list[str]
    kept: list[str]  # they don't exist yet, and become real only if the training fills them
    env: dict[str, str]


def find(env: Mapping[str, str], project: str, *, trackers: bool) -> Caches:
    def expanded(path: str) -> str:
        home = env.get("HOME") or os.path.expanduser("~")
        return os.path.realpath(os.path.join(project, home + path[1:] if path.split("/")[0] == "~" else path))

    found = Caches([], [], {})

    def admit(folder: str) -> bool:
        with contextlib.suppress(OSError):
            if not within(project, folder):
                os.makedirs(folder, exist_ok=True)
                found.writable.append(folder)
        return folder in found.writable

    for cache in _DOWNLOADS:
        for place in cache.places:
            variable, slash, rest = place[1:].partition("/")
            if place.startswith("~"):
                folder = expanded(place)
                found.kept.append(folder) if "/." not in place and not os.path.exists(folder) else admit(folder)
                break
            if env.get(variable):
                folder = expanded(env[variable] + slash + rest)
                if not within(folder, project) and _holds_only(folder, cache.content):
                    admit(folder)
                break
    for variable, default in _COMPILED.items():
        if default and not env.get(variable):
            admit(expanded(default))
        elif admit(folder := expanded(f"{_own_part(env.get(variable, ''), project)}/{variable.lower()}")):
            found.env[variable] = folder
    for folder in map(expanded, _OF_TRACKERS if trackers else ()):
        if os.path.isdir(folder):
            admit(folder)
    return found


def _own_part(chosen: str, project: str) -> str:
    inside = within(os.path.realpath(os.path.join(project, chosen)), project) and not chosen.startswith("~")
    return "~/.cache/instep" if inside else f"{chosen}/instep"


def _holds_only(folder: str, patterns: tuple[str, ...]) -> bool:
    try:
        names = os.listdir(folder)
    except OSError:
        return not os.path.lexists(folder)

    def fits(name: str, pattern: str) -> bool:
        first, _, rest = pattern.partition("/")
        return fnmatch(name, first) and (not rest or any(glob.iglob(rest, root_dir=os.path.join(folder, name))))

    return all(any(fits(name, pattern) for pattern in patterns) for name in names)
