"""Stands for a training where only the machinery is under test: it spares the tests torch's import."""

import os
import subprocess
import sys
import time
from pathlib import Path

mode = sys.argv[1]
print("token:", os.environ.get("TOKEN"))
if mode == "crash":
    raise RuntimeError(f"the token {os.environ.get('TOKEN')} was refused")
if mode == "hang":
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)", *sys.argv[1:]], start_new_session=True)
    time.sleep(900)
score = Path(mode).read_text() if mode.endswith(".txt") else mode
Path("log.csv").write_text(f"epoch,val_accuracy\n0,0.1\n1,{score}\n")
