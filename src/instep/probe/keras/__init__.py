"""The probe for Keras 3 and tf_keras. It writes the same trace as the one for PyTorch, a file per replica."""
