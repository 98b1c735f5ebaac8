"""Writes down which GPUs the training's own framework can use. Run as a script, under the training's interpreter.

python ask_framework.py FRAMEWORK FILE
"""

import importlib
import importlib.util
import json
import os
import sys
from typing import Any


def _of_torch(torch: Any) -> dict[str, Any]:
    name = f"torch {torch.__version__}"
    if not (torch.version.cuda or torch.version.hip):
        return {"obstacle": f"{name} was built without CUDA or ROCm"}
    if not torch.cuda.is_available():
        return {"obstacle": f"{name} finds none that it can use: the driver may be too old for it"}
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return {"obstacle": f"{name} was built without NCCL"}
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {"names": names, "rocm": bool(torch.version.hip)}


def _of_tensorflow(tf: Any) -> dict[str, Any]:
    if not (gpus := tf.config.list_physical_devices("GPU")):
        return {"obstacle": f"TensorFlow {tf.__version__} finds none: CUDA's libraries come with tensorflow[and-cuda]"}
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus]
    return {"names": names, "rocm": tf.test.is_built_with_rocm()}


def _ask(wanted: str) -> dict[str, Any] | None:
    askers = {"torch": _of_torch, "tensorflow": _of_tensorflow}
    if not (present := next(filter(importlib.util.find_spec, (wanted, *askers)), None)):
        return None
    answer = askers[present](importlib.import_module(present))
    # HIP takes the first of these that is not empty. Its numbers count within ROCR_VISIBLE_DEVICES.
    chosen = (answer.get("rocm") and os.environ.get("HIP_VISIBLE_DEVICES")) or os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = chosen.split(",") if chosen else range(len(answer.get("names", ())))
    return answer | {"entries": [str(entry).strip() for entry in entries]}


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    found = _ask(sys.argv[1])
    with open(sys.argv[2], "w", encoding="utf-8") as file:
        json.dump(found, file)
