name: nightly
engine: {kind: local, cpu: true}
cases:
  - name: net
    script: train.py
    ranks: 2
    history: log.csv
    baseline: baseline.json
    checks:
      steps: {steps: 6}
      parity: {loss: {atol: 1e-4}}
      accuracy: {val_accuracy: {min: 0.7, margin: 0.05}}
