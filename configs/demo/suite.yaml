# instep run demo
name: demo
cases:
  - name: pytorch-ddp
    script: digits_ddp.py
    ranks: 2
    timeout: 600
    history: digits.csv
    checks:
      steps: {}
      parity: {loss: {atol: 1e-4}}
      accuracy: {val_accuracy: {min: 0.92, margin: 0.01}}
      # CPU ranks share the cores that the reference has to itself, so 0.5 would be no loss at all.
      speed: {min_efficiency: 0.2}
  - name: keras-mirrored
    script: digits_keras.py
    ranks: 2
    timeout: 600
    checks:
      steps: {}
      parity: {loss: {atol: 1e-4}, val_loss: {atol: 1e-4}}
      accuracy: {val_accuracy: {min: 0.92, margin: 0.01}}
      # About 0.3 on two cores, as so small a step is mostly overhead.
      speed: {min_efficiency: 0.1}
