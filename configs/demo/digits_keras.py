"""Trains a small classifier on scikit-learn's handwritten digits with Keras and MirroredStrategy.

Nothing here knows of instep. On its own it trains on every GPU that it sees: python digits_keras.py
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

TRAINING_SAMPLES = 1536


def load_data():
    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))
    images, labels = (images / 16).astype("float32")[order], labels[order]
    return (images[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES]), (images[-256:], labels[-256:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=64, help="per replica")
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    strategy = tf.distribute.MirroredStrategy()
    batch_size = args.batch_size * strategy.num_replicas_in_sync

    training, validation = load_data()
    training = tf.data.Dataset.from_tensor_slices(training).shuffle(TRAINING_SAMPLES).batch(batch_size)
    validation = tf.data.Dataset.from_tensor_slices(validation).batch(batch_size)

    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((64,)),
                keras.layers.Dense(256, activation="tanh"),
                keras.layers.Dense(256, activation="tanh"),
                keras.layers.Dense(10),
            ]
        )
        model.compile(
            optimizer=keras.optimizers.SGD(args.lr, momentum=0.9),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
    model.fit(training, validation_data=validation, epochs=args.epochs, shuffle=False, verbose=2)


if __name__ == "__main__":
    main()
