import subprocess
import sys

TURNED_OFF = """
import torch
from instep.probe.torch import tf32

backends = torch.backends
backends.fp32_precision = "tf32"  # as Transformers does
tf32.turn_off()
with backends.cudnn.flags(enabled=False):  # which raises if the flags disagree
    pass
print(backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision)
"""


def test_tf32_is_off_for_every_kind_of_layer():
    assert subprocess.check_output([sys.executable, "-c", TURNED_OFF], text=True).split() == ["ieee"] * 3
