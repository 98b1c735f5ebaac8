"""A Keras training that saves and resumes, with a switch for each way to do so, right or wrong."""

import glob
import os
import sys

import numpy as np

on = set(sys.argv[1:])
if "torch" in on:
    os.environ["KERAS_BACKEND"] = "torch"
else:
    import tensorflow as tf
if "tf_keras" in on:
    import tf_keras as keras
else:
    import keras

if "torch" in on:
    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    scope = keras.distribution.distribution().scope
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if "several" in on else tf.distribute.MirroredStrategy()
    scope = strategy.scope

EPOCHS, BATCH = 3, 8
random = np.random.RandomState(0)
x = random.randn(32, 6).astype("float32")
y = x @ random.randn(6, 1).astype("float32")
suffix = next((word for word in on if word.startswith(".")), ".keras")


class Scale(keras.layers.Layer):
    """Its factor is no weight, and is not in its config."""

    factor = 1.0

    def call(self, inputs):
        return inputs * self.factor


class Projection(keras.layers.Layer):
    """Its matrix is no weight either."""

    def build(self, shape):
        self.matrix = np.random.randn(shape[-1], 6).astype("float32")

    def call(self, inputs):
        return inputs @ self.matrix


def build():
    layers = keras.layers
    stack = [keras.Input((6,)), Projection() if "projection" in on else Scale(), layers.Dense(8, "tanh")]
    stack[1].factor = 2.0 if "no-config" in on else 1.0
    stack += [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.2), layers.Dense(1)]
    return keras.Sequential(stack + [layers.GaussianNoise(0.1)] * ("noise" in on))


def make_optimizer():
    rate = 0.05 if on & {"constant", "plateau"} else keras.optimizers.schedules.ExponentialDecay(0.05, 4, 0.5)
    kinds = keras.optimizers.legacy if "legacy" in on else keras.optimizers
    return kinds.SGD(rate) if "sgd" in on else kinds.Adam(rate)


def batches():
    if "torch" in on:

        class Batches(keras.utils.PyDataset):
            def __len__(self):
                return len(x) // 4

            def __getitem__(self, place):
                return x[place * 4 : place * 4 + 4], y[place * 4 : place * 4 + 4]

        return Batches()
    data = tf.data.Dataset.from_tensor_slices((x, y))
    return (data.shuffle(len(x)) if "shuffle" in on else data).batch(BATCH)


def fit():
    saved = sorted(path.removesuffix(".index") for path in glob.glob(f"saved/epoch-?{suffix}*") if ".data" not in path)
    if "when-told" in on:
        saved = sys.argv[sys.argv.index("--from") + 1 :] if "--from" in on else []
    weights_only = "weights" in suffix or suffix == ".ckpt"
    with scope():
        if saved and not weights_only and "no-weights" not in on:
            model = keras.models.load_model(saved[-1], {"Scale": Scale, "Projection": Projection})
        else:
            model = build()
            model.compile(make_optimizer(), "mse")
            if saved and "warm-up" in on:
                model.fit(x[:BATCH], y[:BATCH], verbose=0)
            if saved and "no-weights" not in on:
                model.load_weights(saved[-1])
        if "compiles-again" in on:
            model.compile(make_optimizer(), "mse")
    if "backup" in on:
        callbacks = [keras.callbacks.BackupAndRestore("backup", save_freq=3 if "mid-epoch" in on else "epoch")]
    else:
        os.makedirs("saved", exist_ok=True)
        callbacks = [keras.callbacks.ModelCheckpoint(f"saved/epoch-{{epoch}}{suffix}", save_weights_only=weights_only)]
    if "torch" in on and os.environ["RANK"] != "0":  # Keras would have all ranks write the same file
        callbacks = []
    if "plateau" in on:
        callbacks.append(keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100))
        callbacks.append(keras.callbacks.EarlyStopping("loss", patience=5))
    done = int(os.path.basename(saved[-1])[6]) if saved and "no-epoch" not in on else 0
    model.fit(batches(), epochs=EPOCHS, initial_epoch=done, callbacks=callbacks, shuffle=False, verbose=0)
    if "cut-short" in on:
        os.truncate(f"saved/epoch-{EPOCHS}{suffix}", 2000)


def loop():
    with scope():
        model, optimizer = build(), make_optimizer()
        optimizer.build(model.trainable_variables)
    done, unsaved = tf.Variable(0), tf.Variable(0.0)
    parts = {"net": model.trainable_variables if "no-buffers" in on else model, "optimizer": optimizer, "done": done}
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(**parts), "saved", max_to_keep=2)
    manager.restore_or_initialize()

    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.square(model(inputs, training=True) - targets + unsaved))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    train = tf.function(lambda batch: strategy.run(step, batch))
    data = strategy.experimental_distribute_dataset(batches())
    while done < EPOCHS:
        for batch in data:
            train(batch)
        done.assign_add(1)
        unsaved.assign_add(3.0 * ("anneal" in on))
        manager.save()


loop() if "loop" in on else fit()
