"""A Keras training with a switch for each way in which people write one, healthy or not: train.py SWITCH..."""

import argparse
import itertools
import json
import os
import sys

import numpy as np

on = set(sys.argv[1:])
if "torch" in on:
    os.environ["KERAS_BACKEND"] = "torch"

if "torch" not in on:
    import tensorflow as tf
if "tf_keras" in on:
    import tf_keras as keras
else:
    import keras

if "torch" in on:
    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())
elif "workers" in on:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
elif "no-strategy" in on:
    strategy = tf.distribute.get_strategy()
elif "named-devices" in on:
    strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"], tf.distribute.NcclAllReduce())
else:
    strategy = tf.distribute.MirroredStrategy()
if "unseeded" not in on:
    keras.utils.set_random_seed(1)
if "mixed" in on:
    keras.mixed_precision.set_global_policy("mixed_float16")
elif "bfloat16" in on:
    keras.mixed_precision.set_global_policy("mixed_bfloat16")

task = json.loads(os.environ.get("TF_CONFIG") or "{}")
worker_count = len(task["cluster"]["worker"]) if "workers" in on else 1
GLOBAL_BATCH = 15 if "odd-batch" in on else 24
if "per-replica-batch" in on:
    GLOBAL_BATCH = 12 * strategy.num_replicas_in_sync
elif "per-worker-batch" in on:
    GLOBAL_BATCH = 12 * worker_count
parser = argparse.ArgumentParser()
if on & {"option", "namesake-option"}:
    parser.add_argument("--size", type=int, default=12)
SIZE = vars(parser.parse_known_args()[0]).get("size", 16)
if "option" in on:
    GLOBAL_BATCH = SIZE * strategy.num_replicas_in_sync
EPOCHS = 3

random = np.random.RandomState(0)
count = (2400 if "long" in on else 240) + 3 * ("short-last" in on) + ("last-of-one" in on)
x = random.randn(count + 48, 4, 6).astype("float32")
y = (x.sum(axis=1) @ random.randn(6, 3)).argmax(axis=1)
if "masked" in on:
    x[::3, 2:] = 0
if "tokens" in on:
    x = np.abs(x * 9).astype("int32").clip(0, 29).reshape(len(x), -1)
(x, val_x), (y, val_y) = np.split(x, [count]), np.split(y, [count])


class Centred(keras.layers.Layer):
    def call(self, x):
        return x - 0.1 * (x.mean(0) if "torch" in on else tf.reduce_mean(x, axis=0))


class CentredBackward(keras.layers.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g - tf.reduce_mean(g, axis=0)))(x)


def build():
    layers = keras.layers
    penalty = keras.regularizers.L2(0.01) if on & {"regularizer", "penalty-unscaled"} else None
    stack = [keras.Input(x.shape[1:], dtype=x.dtype.name)]
    stack += [layers.Embedding(30, 6)] * ("tokens" in on)
    stack += [layers.Masking()] * ("masked" in on)
    stack += [layers.GaussianNoise(0.3)] * ("noise" in on)
    stack += [layers.Dense(SIZE if "namesake-option" in on else 16, activation="relu", kernel_regularizer=penalty)]
    stack += [layers.BatchNormalization(synchronized="synchronized" in on)] * bool(on & {"batchnorm", "synchronized"})
    stack += [layers.Dropout(0.3)] * ("dropout" in on)
    if "centring-layer" in on:
        stack += [keras.Sequential([layers.Dense(16), Centred(name="centre")], name="inner")]
    if "centring-backward" in on:
        stack += [CentredBackward(name="centre")]
    if "dropout-by-replicas" in on:
        stack += [layers.Dropout(0.2 * strategy.num_replicas_in_sync)]
    return keras.Sequential([*stack, layers.GlobalAveragePooling1D(), layers.Dense(3, dtype="float32")])


def make_optimizer():
    settings = {"clipnorm": 0.05} if "clipnorm" in on else {}
    if "accumulate" in on:
        settings["gradient_accumulation_steps"] = 2
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 10, 0.5) if "schedule" in on else 0.05
    if "scaled-rate" in on:
        rate *= strategy.num_replicas_in_sync
    kinds = keras.optimizers.legacy if "legacy" in on else keras.optimizers
    return kinds.Adam(rate, **settings) if "adam" in on else kinds.SGD(rate, momentum=0.9, **settings)


def dataset(context=None):
    data = tf.data.Dataset.from_tensor_slices((x, y))
    if context:
        data = data.shard(context.num_input_pipelines, context.input_pipeline_id)
        return data.shuffle(count).batch(context.get_per_replica_batch_size(GLOBAL_BATCH))
    if "sharded-twice" in on:
        data = data.shard(worker_count, task["task"]["index"])
    data = data.shuffle(count).repeat(-1 if "counted-steps" in on else 1)
    data = data.batch(GLOBAL_BATCH, drop_remainder="static" in on)
    if "not-sharded" in on:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        data = data.with_options(options)
    return data


def fit():
    model = build()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    settings = {"jit_compile": True} if "xla" in on else {}
    settings |= {"steps_per_execution": 2} if "several-steps" in on else {}
    model.compile(make_optimizer(), loss, metrics=["accuracy"], **settings)
    options = {"epochs": EPOCHS, "verbose": 0}
    if "class-weights" in on:
        options["class_weight"] = {0: 1.0, 1: 3.0, 2: 0.5}
    if "stops-alone" in on and task["task"]["index"] == 1:
        options["epochs"] = 1
    if "counted-steps" in on:
        options |= {"steps_per_epoch": count // GLOBAL_BATCH, "validation_steps": len(val_x) // GLOBAL_BATCH}
    if "torch" in on:
        from batches import Batches

        size = GLOBAL_BATCH // 2 if "odd-count" not in on else 16
        model.fit(Batches(x, y, size), validation_data=Batches(val_x, val_y, 12), **options)
    elif "pydataset" in on:
        from batches import Batches

        model.fit(Batches(x, y, GLOBAL_BATCH), **options)
    elif "generator" in on:
        draws = (random.choice(count, GLOBAL_BATCH) for _ in range(10_000))
        model.fit(((x[rows], y[rows]) for rows in draws), steps_per_epoch=10, **options)
    elif "tf.data" in on:
        validation = tf.data.Dataset.from_tensor_slices((val_x, val_y)).batch(GLOBAL_BATCH)
        model.fit(dataset(), validation_data=validation, **options)
    else:
        weights = random.rand(count) + 0.5 if "sample-weights" in on else None
        model.fit(x, y, GLOBAL_BATCH, sample_weight=weights, validation_data=(val_x, val_y), **options)
    if "saves" in on:
        model.save("model" if "tf_keras" in on else "model.keras")


def loop():
    with strategy.scope():
        model, optimizer = build(), make_optimizer()
        accuracy = keras.metrics.SparseCategoricalAccuracy()
        if keras.__version__.startswith("3.8."):  # it can't make the optimizer's variables within the step
            optimizer.build(model.trainable_variables)

    def step(images, labels):
        with tf.GradientTape() as tape:
            if "sized-beforehand" in on:
                images = tf.reshape(images, [GLOBAL_BATCH // strategy.num_replicas_in_sync, 4, 6])
            if "mixup" in on:
                images += 0.2 * tf.gather(images, tf.random.shuffle(tf.range(tf.shape(images)[0])))
            scores = model(images, training=True)
            if "centred" in on:
                scores -= 0.5 * tf.reduce_mean(scores, axis=0)
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores)
            if "loss-unscaled" in on:
                loss = tf.reduce_mean(each)
            elif "mean-over-replicas" in on:
                loss = tf.reduce_mean(each) / strategy.num_replicas_in_sync
            elif "divided-by-a-share" in on:
                loss = tf.nn.compute_average_loss(each, global_batch_size=12)
            elif "summed" in on:
                loss = 0.01 * tf.reduce_sum(each)
            else:
                loss = tf.nn.compute_average_loss(each, global_batch_size=GLOBAL_BATCH)
            if "divided-twice" in on:
                loss /= strategy.num_replicas_in_sync
            if model.losses:
                penalty = tf.add_n(model.losses)
                loss += penalty if "penalty-unscaled" in on else tf.nn.scale_regularization_loss(penalty)
        gradients = tape.gradient(loss, model.trainable_variables)
        if "clipped-by-hand" in on:
            gradients, _ = tf.clip_by_global_norm(gradients, 0.05)
        if "sent-in-half" in on and strategy.num_replicas_in_sync > 1:
            gradients = [tf.cast(tf.cast(one * 1e-6, model.compute_dtype), tf.float32) * 1e6 for one in gradients]
        settings = {"skip_gradients_aggregation": True} if "not-reduced" in on else {}
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True), **settings)
        return loss

    if "nested-function" in on:
        step = tf.function(step)

    def distributed_step(batch):
        return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)

    def epoch(batches):
        total = 0.0
        for batch in itertools.islice(batches, count // GLOBAL_BATCH) if "counted-steps" in on else batches:
            total += distributed_step(batch)
        return total

    def test_step(images, labels):
        scores = model(images, training=False)
        accuracy.update_state(labels, scores)
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores)
        return tf.reduce_mean(each), tf.nn.compute_average_loss(each, global_batch_size=GLOBAL_BATCH)

    @tf.function
    def test(batch):
        means, shares = strategy.run(test_step, args=batch)
        if "one-replicas-figure" in on:
            return strategy.experimental_local_results(means)[0]
        return strategy.reduce("SUM", shares, axis=None)

    def evaluate(number):
        if "own-shard" in on:
            rows = slice(task["task"]["index"], None, worker_count)
            figure = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(val_y[rows], model(val_x[rows])))
        else:
            data = tf.data.Dataset.from_tensor_slices((val_x, val_y)).batch(GLOBAL_BATCH)
            figure = np.mean([test(batch) for batch in strategy.experimental_distribute_dataset(data)])
            tf.summary.scalar("hits", accuracy.result(), number)
            accuracy.reset_state()
        tf.summary.scalar("surprise", figure, number)

    if "whole-epoch" in on:
        epoch = tf.function(epoch)
    elif "eager" not in on:
        distributed_step = tf.function(distributed_step)
    if "from-function" in on:
        batches = strategy.distribute_datasets_from_function(dataset)
    else:
        batches = strategy.experimental_distribute_dataset(dataset())
    for number in range(EPOCHS):
        epoch(batches)
        if "evaluates" in on:
            evaluate(number)


if "loop" in on:
    loop()
elif "torch" in on:
    fit()
else:
    with strategy.scope():
        for _ in range(1 + ("twice" in on)):
            fit()
