"""DistilBERT fine-tuned on SST-2, from the Hugging Face hub. Needs the `hub` extra."""

import json
import math
from pathlib import Path

import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

Weights = dict[str, np.ndarray]


class Affine(tf.Module):
    """A dense layer or, where its weight is a vector, a layer normalisation."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.weight = tf.Variable(weights[f"{name}.weight"].T, name=f"{name}.weight")
        self.bias = tf.Variable(weights[f"{name}.bias"], name=f"{name}.bias")

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if self.weight.shape.rank == 2:
            return tf.nn.bias_add(x @ self.weight, self.bias)
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
        return centred * tf.math.rsqrt(variance + 1e-12) * self.weight + self.bias


class Block(tf.Module):
    """One encoder layer, over the tokens of all sentences as rows of one matrix."""

    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.merge = (
            Affine(weights, f"{name}.attention.{part}_lin") for part in ("q", "k", "v", "out")
        )
        self.expand, self.shrink = (Affine(weights, f"{name}.ffn.lin{n}") for n in (1, 2))
        self.norms = [Affine(weights, f"{name}.{part}_layer_norm") for part in ("sa", "output")]

    def __call__(self, tokens: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        width = tokens.shape[-1]
        depth = width // self.heads

        def by_head(rows: tf.Tensor) -> tf.Tensor:
            shape = [-1, tf.shape(mask)[-1], self.heads, depth]
            return tf.transpose(tf.reshape(rows, shape), [0, 2, 1, 3])

        scores = tf.matmul(by_head(self.query(tokens)), by_head(self.key(tokens)), adjoint_b=True)
        attended = tf.nn.softmax(scores / math.sqrt(depth) + mask) @ by_head(self.value(tokens))
        attended = tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [-1, width])
        tokens = self.norms[0](tokens + self.merge(attended))
        return self.norms[1](tokens + self.shrink(tf.nn.gelu(self.expand(tokens))))


class Classifier(tf.Module):
    def __init__(self, weights: Weights, layers: int, heads: int) -> None:
        self.words, self.positions = (
            tf.Variable(weights[f"distilbert.embeddings.{kind}_embeddings.weight"], name=kind)
            for kind in ("word", "position")
        )
        self.norm = Affine(weights, "distilbert.embeddings.LayerNorm")
        names = (f"distilbert.transformer.layer.{n}" for n in range(layers))
        self.blocks = [Block(weights, name, heads) for name in names]
        self.pool, self.head = Affine(weights, "pre_classifier"), Affine(weights, "classifier")

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 2)
    def __call__(self, input_ids: tf.Tensor, attention_mask: tf.Tensor) -> dict[str, tf.Tensor]:
        length = tf.shape(input_ids)[1]
        embedded = tf.gather(self.words, input_ids) + tf.gather(self.positions, tf.range(length))
        tokens = self.norm(tf.reshape(embedded, [-1, embedded.shape[-1]]))
        mask = tf.where(attention_mask > 0, 0.0, -1e9)[:, None, None]
        for block in self.blocks:
            tokens = block(tokens, mask)
        return {"logits": self.head(tf.nn.relu(self.pool(tokens[::length])))}


def build(repo: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english") -> Classifier:
    config = json.loads(Path(hf_hub_download(repo, "config.json")).read_text())
    weights = load_file(hf_hub_download(repo, "model.safetensors"))
    return Classifier(weights, config["n_layers"], config["n_heads"])
