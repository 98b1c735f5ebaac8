# instep run keras
# Distributed against serial, for Keras 3 and tf_keras under both strategies. Run it after each upgrade.
name: keras

x-case: &case
  script: strategies.py
  ranks: 2
  timeout: 600
  env: {TF_CPP_MIN_LOG_LEVEL: 3}
x-limits:
  - &loss {atol: 1e-4, rtol: 1e-5}
  - &test-loss {atol: 1e-2, rtol: 1e-5}
  - &exact {atol: 1e-6, rtol: 1e-5}
x-set-ups: &set-ups
  args: [[keras, mirrored], [tf_keras, mirrored], [tf_keras, multi-worker]]
x-progress: &progress
  output: {lines: '^(evaluate|predict): |^ *\d+/\d+ ', same: true, chief_only: true, atol: 1e-6, rtol: 1e-5}

cases:
  - name: optimizers
    <<: *case
    args: [--run, optimizers]
    matrix: *set-ups
    checks:
      parity:
        loss: *loss
        sgd/loss: *loss
        sgd/accuracy: *exact
        momentum/loss: *loss
        momentum/accuracy: *exact
        nesterov/loss: *loss
        nesterov/accuracy: *exact
        adam/loss: *loss
        adam/accuracy: *exact
        adagrad/loss: *loss
        adagrad/accuracy: *exact
        adadelta/loss: *loss
        adadelta/accuracy: *exact
        adamax/loss: *loss
        adamax/accuracy: *exact
        nadam/loss: *loss
        nadam/accuracy: *exact
        rmsprop/loss: *loss
        rmsprop/accuracy: *exact

  - name: callbacks
    <<: *case
    args: [--run, callbacks]
    matrix: *set-ups
    checks:
      parity: {all: *exact, lr: *exact, epochs_run: {atol: 0}}
      # Of 30 epochs, so EarlyStopping did stop it.
      all_ranks: {epochs_run: {same: true, max: 29}}
      files:
        history.csv: {same: true, atol: 1e-6, rtol: 1e-5}
        tensorboard/train: {count: 1}
        tensorboard/validation: {count: 1}

  - name: evaluation
    <<: *case
    args: [--run, even, --run, short_last_batch, --run, odd_batch]
    matrix: *set-ups
    checks:
      parity:
        even/test_loss: *test-loss
        even/test_accuracy: *exact
        short_last_batch/test_loss: *test-loss
        short_last_batch/test_accuracy: *exact
        odd_batch/test_loss: *test-loss
        odd_batch/test_accuracy: *exact

  - name: progress
    <<: *case
    args: [--run, progress]
    matrix: *set-ups
    checks: *progress
