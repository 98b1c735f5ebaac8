"""Runs a script that was written for CUDA on CPU ranks.

The script is told that it has a GPU per rank. torch and the libraries are told the truth, so they take their own CPU
paths, and whatever the script then asks to put on a GPU stays on the CPU.
"""

from __future__ import annotations

import torch

from instep.probe.torch.stand_in import cuda, distributed, frameworks, tensors


def install() -> None:
    tensors.install()
    cuda.install()
    if torch.distributed.is_available():
        distributed.install()
    frameworks.install()
