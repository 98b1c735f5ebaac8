"""Exercises Keras under a distribution strategy, on scikit-learn's handwritten digits.

Each scenario trains or evaluates a small classifier and reports what the suite compares with a serial run's.
Several can share a process, as importing TensorFlow costs more than any of them.
"""

import argparse
import functools
import importlib

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from instep import report

BATCH = 32
OPTIMIZERS = {
    "sgd": ("SGD", {"learning_rate": 0.1}),
    "momentum": ("SGD", {"learning_rate": 0.1, "momentum": 0.9}),
    "nesterov": ("SGD", {"learning_rate": 0.1, "momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"learning_rate": 0.01}),
    "adagrad": ("Adagrad", {"learning_rate": 0.1}),
    "adadelta": ("Adadelta", {"learning_rate": 1.0}),
    "adamax": ("Adamax", {"learning_rate": 0.01}),
    "nadam": ("Nadam", {"learning_rate": 0.01}),
    "rmsprop": ("RMSprop", {"learning_rate": 0.01}),
}


class Scenarios:
    def __init__(self, keras, strategy):
        self.keras, self.strategy = keras, strategy
        images, labels = load_digits(return_X_y=True)
        order = np.random.RandomState(0).permutation(len(labels))
        images, labels = (images / 16).astype("float32")[order], labels[order]
        self.training, self.test = (images[:384], labels[:384]), (images[-600:], labels[-600:])

    def model(self, optimizer="sgd", **settings):
        keras = self.keras
        keras.utils.set_random_seed(0)
        kind, usual = OPTIMIZERS[optimizer]
        with self.strategy.scope():
            model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)])
            model.compile(
                optimizer=getattr(keras.optimizers, kind)(**usual, **settings),
                loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                metrics=["accuracy"],
            )
        return model

    def fit(self, model, samples=384, **options):
        images, labels = (part[:samples] for part in self.training)
        return model.fit(images, labels, batch_size=BATCH, shuffle=False, verbose=0, **options).history

    @functools.cached_property
    def trained(self):
        model = self.model()
        self.fit(model, epochs=2)
        return model

    def evaluate(self, name, samples, batch_size):
        images, labels = (part[:samples] for part in self.test)
        loss, accuracy = self.trained.evaluate(images, labels, batch_size=batch_size, verbose=0)
        report({f"{name}/test_loss": loss, f"{name}/test_accuracy": accuracy})

    def optimizers(self):
        for name in OPTIMIZERS:
            history = self.fit(self.model(name), epochs=2)
            report({f"{name}/loss": history["loss"][-1], f"{name}/accuracy": history["accuracy"][-1]})

    def callbacks(self):
        kinds = self.keras.callbacks
        callbacks = [
            kinds.LearningRateScheduler(lambda epoch: 0.2 * 0.8**epoch),
            kinds.EarlyStopping("val_loss", min_delta=0.1, patience=1),
            kinds.CSVLogger("history.csv"),
            kinds.TensorBoard("tensorboard", write_graph=False),
        ]
        validation = tuple(part[:256] for part in self.test)
        history = self.fit(self.model(), epochs=30, validation_data=validation, callbacks=callbacks)
        report({"epochs_run": len(history["loss"])})

    def even(self):
        self.evaluate("even", 576, BATCH)

    def short_last_batch(self):
        self.evaluate("short_last_batch", 579, BATCH)

    def odd_batch(self):
        self.evaluate("odd_batch", 600, 15)

    def short_last_training_batch(self):
        self.fit(self.model(), samples=355, epochs=2)

    def clipping(self):
        self.fit(self.model(clipnorm=0.1), epochs=2)

    def progress(self):
        model, (images, labels) = self.model(), (part[:128] for part in self.test)
        calls = {"evaluate": (images, labels), "predict": (images,)}
        settings = {"count_mode": "steps"} if self.keras.__name__ == "tf_keras" else {}
        for name, data in calls.items():
            for verbose in (0, 1, 2):
                for explicit in (False, True):
                    if self.strategy.extended.should_checkpoint:  # the chief
                        print(f"{name}: verbose={verbose}, {'with' if explicit else 'without'} a ProgbarLogger")
                    callbacks = [self.keras.callbacks.ProgbarLogger(**settings)] if explicit else []
                    getattr(model, name)(*data, batch_size=BATCH, verbose=verbose, callbacks=callbacks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keras", choices=["keras", "tf_keras"])
    parser.add_argument("strategy", choices=["mirrored", "multi-worker"])
    parser.add_argument("--run", action="append", required=True, metavar="SCENARIO")
    args = parser.parse_args()

    tf.get_logger().setLevel("ERROR")  # a warning would land in the middle of a progress bar
    keras = importlib.import_module(args.keras)
    if args.strategy == "mirrored":
        strategy = tf.distribute.MirroredStrategy()
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    scenarios = Scenarios(keras, strategy)
    for name in args.run:
        getattr(scenarios, name)()


if __name__ == "__main__":
    main()
