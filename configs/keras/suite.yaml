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
    checks: &callbacks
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
    matrix: {args: [[tf_keras, mirrored], [tf_keras, multi-worker]]}
    checks:
      parity:
        <<: &whole-batches
          even/test_loss: *test-loss
          even/test_accuracy: *exact
          short_last_batch/test_loss: *test-loss
          short_last_batch/test_accuracy: *exact
        odd_batch/test_loss: *test-loss
        odd_batch/test_accuracy: *exact

  - name: evaluation-keras-3
    <<: *case
    args: [--run, even, --run, short_last_batch, keras, mirrored]
    checks: {parity: *whole-batches}

  - name: progress
    <<: *case
    args: [--run, progress]
    matrix: {args: [[keras, mirrored], [tf_keras, mirrored]]}
    checks: *progress

  - name: clipping
    <<: *case
    args: [--run, clipping, tf_keras, mirrored]
    checks: {parity: {loss: *loss}}

  # What Keras gets wrong today. Each of these is flagged once it starts to pass.
  - name: odd-batch-keras-3
    <<: *case
    args: [--run, odd_batch, keras, mirrored]
    checks: {parity: {odd_batch/test_loss: *test-loss, odd_batch/test_accuracy: *exact}}
    expect_failure: {reason: Keras 3 crashes on a first batch that doesn't divide by the replicas., causes: keras-crash}

  - name: multi-worker-keras-3
    <<: *case
    args: [--run, callbacks, --run, progress, keras, multi-worker]
    checks: {<<: [*callbacks, *progress]}
    expect_failure: {reason: Keras 3's fit and evaluate crash under several workers., causes: keras-crash}

  - name: progress-multi-worker
    <<: *case
    args: [--run, progress, tf_keras, multi-worker]
    checks: *progress
    expect_failure: {reason: Every worker prints the progress bar., causes: output-not-chief-only}

  - name: clipping-keras-3
    <<: *case
    args: [--run, clipping, keras, mirrored]
    checks: [steps]
    expect_failure: {reason: Keras 3 clips before the all-reduce., causes: clipped-per-rank}

  - name: short-last-training-batch
    <<: *case
    args: [--run, short_last_training_batch]
    matrix: {args: [[keras, mirrored], [tf_keras, mirrored]]}
    checks: {parity: {loss: *loss}}
    expect_failure: {reason: "fit weights the replicas equally, whatever their samples.", causes: parity}
