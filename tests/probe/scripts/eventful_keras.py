"""Trains on two replicas with all that a control could change, and writes a hash of its weights and losses."""

import hashlib
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.config.threading.set_intra_op_parallelism_threads(1)
keras.utils.set_random_seed(7)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    hidden = [keras.layers.Dense(16), keras.layers.BatchNormalization(), keras.layers.ReLU(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input([8]), keras.layers.GaussianNoise(0.1), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01, clipnorm=0.1), "mse")
history = model.fit(np.random.randn(96, 8), np.random.randn(96, 1), batch_size=8, epochs=2, verbose=0)
arrays = [*model.get_weights(), np.array(history.history["loss"])]
Path(sys.argv[1], "state").write_text(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
