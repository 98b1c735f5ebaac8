import json
import os
import socket

import pytest

from instep import Evaluator, Reporter, assert_on_all_ranks, report
from instep.metrics import gather, numpy_metric, sync

pytestmark = pytest.mark.slow


@pytest.mark.ranks(1, process_group=False, cpu=True)
def test_report_and_sync_with_two_replicas():
    import keras
    import numpy as np
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    rows = strategy.experimental_distribute_values_from_function(lambda c: tf.ones(c.replica_id_in_sync_group + 1))

    def step(own):
        size = tf.reduce_sum(own)
        return size, [sync({"size": size}, op)["size"] for op in ("sum", "mean", "min", "max")], gather(own)

    sizes, reduced, gathered = tf.function(lambda: strategy.run(step, (rows,)))()
    assert [float(value) for value in strategy.experimental_local_results(reduced)[1]] == [3, 1.5, 1, 2]
    assert [len(part) for part in strategy.experimental_local_results(gathered)[0]] == [1, 2]
    assert float(sync(sizes)) == 3

    class Watched(keras.layers.Layer):
        def call(self, x):
            report({"mean": keras.ops.mean(x)}, self)
            return x

    model = keras.Sequential([keras.Input((1,)), Watched(name="watched"), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.arange(5, dtype="float32")[:, None]
    with Reporter() as reporter:
        reporter.add_observers("main", model)
        model.fit(x, x, batch_size=3, shuffle=False, verbose=0)
    assert reporter.observation == {"main/watched/mean": 3.5}
    assert Evaluator(tf.data.Dataset.from_tensor_slices(x).batch(3), model).evaluate() == {"main/watched/mean": 2}
    assert isinstance(numpy_metric(np.sum)(tf.ones(2)), tf.Tensor)


@pytest.fixture
def workers():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]


@pytest.mark.ranks(2, process_group=False, cpu=True)
def test_sync_across_workers(workers):
    import tensorflow as tf

    rank = int(os.environ["RANK"])
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    assert sync({"a": rank + 1, "b": tf.constant(rank + 1.0)}, "mean") == {"a": 1.5, "b": 1.5}
    with strategy.scope():
        assert gather([rank] * rank) == [[], [1]]
    shard = tf.data.Dataset.range(21).shard(2, rank).batch(4)
    assert_on_all_ranks(Evaluator(shard, lambda x: report({"x": x})).evaluate() == {"x": 10})
