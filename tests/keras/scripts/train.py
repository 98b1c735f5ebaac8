"""A Keras training with a switch for each way in which people write one, healthy or not: train.py SWITCH..."""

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

task = json.loads(os.environ.get("TF_CONFIG") or "{}")
worker_count = len(task["cluster"]["worker"]) if "workers" in on else 1
GLOBAL_BATCH = 15 if "odd-batch" in on else 24
if "per-replica-batch" in on:
    GLOBAL_BATCH = 12 * strategy.num_replicas_in_sync
elif "per-worker-batch" in on:
    GLOBAL_BATCH = 12 * worker_count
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


def build():
    layers = keras.layers
    penalty = keras.regularizers.L2(0.01) if on & {"regularizer", "penalty-unscaled"} else None
    stack = [keras.Input(x.shape[1:], dtype=x.dtype.name)]
    stack += [layers.Embedding(30, 6)] * ("tokens" in on)
    stack += [layers.Masking()] * ("masked" in on)
    stack += [layers.GaussianNoise(0.3)] * ("noise" in on)
    stack += [layers.Dense(16, activation="relu", kernel_regularizer=penalty)]
    stack += [layers.BatchNormalization(synchronized="synchronized" in on)] * bool(on & {"batchnorm", "synchronized"})
    stack += [layers.Dropout(0.3)] * ("dropout" in on)
    return keras.Sequential([*stack, layers.GlobalAveragePooling1D(), layers.Dense(3)])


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
    data = data.shuffle(count).batch(GLOBAL_BATCH)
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

    def step(images, labels):
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images, training=True))
            if "loss-unscaled" in on:
                loss = tf.reduce_mean(each)
            elif "mean-over-replicas" in on:
                loss = tf.reduce_mean(each) / strategy.num_replicas_in_sync
            else:
                loss = tf.nn.compute_average_loss(each, global_batch_size=GLOBAL_BATCH)
            if model.losses:
                penalty = tf.add_n(model.losses)
                loss += penalty if "penalty-unscaled" in on else tf.nn.scale_regularization_loss(penalty)
        gradients = tape.gradient(loss, model.trainable_variables)
        if "clipped-by-hand" in on:
            gradients, _ = tf.clip_by_global_norm(gradients, 0.05)
        settings = {"skip_gradients_aggregation": True} if "not-reduced" in on else {}
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True), **settings)
        return loss

    if "nested-function" in on:
        step = tf.function(step)

    def distributed_step(batch):
        return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)

    def epoch(batches):
        total = 0.0
        for batch in batches:
            total += distributed_step(batch)
        return total

    if "whole-epoch" in on:
        epoch = tf.function(epoch)
    elif "eager" not in on:
        distributed_step = tf.function(distributed_step)
    if "from-function" in on:
        batches = strategy.distribute_datasets_from_function(dataset)
    else:
        batches = strategy.experimental_distribute_dataset(dataset())
    for _ in range(EPOCHS):
        epoch(batches)


if "loop" in on:
    loop()
elif "torch" in on:
    fit()
else:
    with strategy.scope():
        for _ in range(1 + ("twice" in on)):
            fit()
