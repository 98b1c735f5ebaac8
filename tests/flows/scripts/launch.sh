#!/bin/bash
set -e
cd "$(dirname "$0")"
torchrun --nproc-per-node "$1" --master-port "$2" configured.py optimizer.lr=0.1 epochs=3
