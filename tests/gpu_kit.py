"""A script that is written for CUDA, and stand-ins for what tells of GPUs."""

import uuid
from pathlib import Path

SCRIPT = Path(__file__).parent / "cuda" / "train.py"
_TORCH = """
import os
from types import SimpleNamespace as Names
{start}
__version__, version, names = "2.9.0", Names(cuda={cuda!r}, hip={hip!r}), {names!r}
if chosen := os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES"):
    names = [names[int(entry)] for entry in chosen.split(",")]
cuda = Names(is_available=lambda: bool(names), device_count=names.__len__, get_device_name=names.__getitem__)
distributed = Names(is_available=lambda: True, is_nccl_available=lambda: {nccl})
"""


def write_driver(folder, count):
    listing = "".join(f"{index}, GPU-{uuid.uuid4()}, Listed GPU\n" for index in range(count))
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\ncat <<END\n{listing}END\n")
    (folder / "nvidia-smi").chmod(0o755)


def write_torch(folder, names=("Test GPU",) * 3, cuda="12.8", hip=None, nccl=True, start=""):
    """Returns the entry for PYTHONPATH."""
    folder.mkdir(exist_ok=True)
    (folder / "torch.py").write_text(_TORCH.format(names=list(names), cuda=cuda, hip=hip, nccl=nccl, start=start))
    return str(folder)
