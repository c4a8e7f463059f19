"""Models for the tests that go through every stage."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable

from tests.weights.support import Linear

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)


class Doubled(keras.layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def net(learning_rate=0.1):
    """Unseeded, so that a stage that built it again without restoring would show."""
    model = keras.Sequential([keras.Input((2,), name="x"), Doubled(4), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(learning_rate), "mse", run_eagerly=True)
    return model


def constant_net(learning_rate):
    model = net(learning_rate)
    model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
    return model


def actor_and_critic(value=1):
    """Its signature reads the actor and a large constant, and never the critic."""
    module = tf.Module()
    module.actor, module.critic = Linear(value).dense, Linear(-value).dense
    zeros = tf.zeros((600, 600))
    module.act = tf.function(
        lambda x: x @ module.actor.kernel + module.actor.bias + tf.reduce_sum(zeros),
        input_signature=[tf.TensorSpec((None, 1))],
    )
    return module


def sharded(rows=(3, 2)):
    module = tf.Module()
    module.table = ShardedVariable([tf.Variable(tf.zeros((n, 2))) for n in rows])
    module.serve = tf.function(
        lambda x: tf.nn.embedding_lookup(module.table, x),
        input_signature=[tf.TensorSpec([None], tf.int64)],
    )
    return module
