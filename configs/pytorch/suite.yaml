# Run it after each upgrade of torch, Lightning, a driver or a machine: instep run pytorch
name: pytorch
cases:
  - name: in-step
    script: train.py
    ranks: 2
    timeout: 600
    matrix:
      --parallel: [ddp, fsdp2]
      --optimizer: [sgd, adamw]
    checks: [steps]

  - name: in-step-on-3
    script: train.py
    args: [--parallel, fsdp2, --optimizer, rmsprop]
    ranks: 3
    timeout: 600
    checks: [steps]

  - name: lightning
    script: one_device.py
    args: [lightning]
    ranks: 1
    timeout: 600
    env:
      OMP_NUM_THREADS: 1  # one thread is less at the mercy of the machine's other work
      # Or glibc hands memory back after each step, by a rule that depends on what the process has imported.
      MALLOC_TRIM_THRESHOLD_: 1073741824
      MALLOC_MMAP_THRESHOLD_: 33554432
    reference: {args: [loop]}
    checks:
      parity: {loss: {atol: 1e-5}}
      speed: {max_slowdown: 0.1, max_extra_seconds_per_epoch: 0.6, max_repeats: 30}

  - name: checkpoints
    script: train.py
    args: [--epochs, 10, --checkpoint, "{output}/last.pt"]
    ranks: 2
    timeout: 600
    reference: none
    checks:
      accuracy: {val_accuracy: {min: 0.95}, reloaded_accuracy: {min: 0.95}}
      resume: {}
      reload: {}

  # The floor holds on any machine. `instep trend pytorch` follows each cell from run to run, and in a copy of this
  # suite a `baseline` holds each to the speed of your own hardware.
  - name: throughput
    script: train.py
    args: [--epochs, 3]
    env: {OMP_NUM_THREADS: 1}
    timeout: 600
    reference: none
    matrix:
      ranks: [1, 2]
      --batch-size: [16, 128]
    checks:
      speed: {min_throughput: 300}
