"""What depends on the insides of TensorFlow or Keras, and may move between their releases."""
