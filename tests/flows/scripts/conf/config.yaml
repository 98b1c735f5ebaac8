epochs: 1
optimizer:
  lr: 0.0
