"""Small networks with the structure of real ones, in either Keras."""

import collections

import numpy as np
import tensorflow as tf

from export_pipeline.transforms.savedmodel.model import SavedModel
from tests.precision.models import save


def convolutional(keras):
    """A ResNet's stem and two of its blocks, then one of MobileNet's."""
    layers = keras.layers

    def convolve(x, filters, size, activation=None, **options):
        x = layers.Conv2D(filters, size, use_bias=size == 1, **options)(x)
        x = layers.BatchNormalization()(x)
        return activation(x) if activation else x

    image = keras.Input((12, 12, 3))
    x = convolve(layers.ZeroPadding2D(1)(image), 16, 3, layers.ReLU())
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in range(2):
        shortcut = x if block else convolve(x, 24, 1)
        x = convolve(convolve(x, 16, 3, layers.ReLU(), padding="same"), 24, 1)
        x = layers.ReLU()(x + shortcut)
    y = layers.ZeroPadding2D(1)(convolve(x, 32, 1, layers.ReLU(6.0)))
    y = layers.ReLU(6.0)(layers.BatchNormalization()(layers.DepthwiseConv2D(3)(y)))
    x = layers.GlobalAveragePooling2D()(x + convolve(y, 24, 1))
    return _seeded(keras.Model(image, layers.Dense(48)(x)))


def transformer(keras):
    layers = keras.layers
    tokens = keras.Input((None, 32))
    x = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(4, 8)(tokens, tokens))
    x = x + layers.Dense(32)(layers.Dense(64, activation="gelu")(x))
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    return _seeded(keras.Model(tokens, layers.Dense(40)(x[:, 0])))


def saved(folder, model):
    """Saves it behind a nested function, as exporters do."""
    inner = tf.function(lambda x: model(x, training=False))
    example = np.zeros((1, *(size or 5 for size in model.input_shape[1:])), np.float32)
    variables = {
        f"{weight.name.split('/')[-1].removesuffix(':0')}_{n}": getattr(weight, "_value", weight)
        for n, weight in enumerate(model.weights)
    }
    return save(folder, lambda _, x: inner(x), example, **variables)


def ops_of(folder):
    """Counts those that a request runs."""
    model = SavedModel(folder)
    return collections.Counter(node.op for _, node in model.program.nodes(model.reach()))


def _seeded(model):
    """No weight keeps the ones or zeros that would hide a mistake."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "variance" in weight.name or "gamma" in weight.name:
            weight.assign(random.uniform(0.5, 2, shape))
        elif "kernel" in weight.name:
            weight.assign(random.standard_normal(shape) / np.prod(shape[:-1]) ** 0.5)
        else:
            weight.assign(0.2 * random.standard_normal(shape))
    return model
