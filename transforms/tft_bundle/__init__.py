"""An analysed tf.Transform, put in front of a model. tf.Transform itself is never imported here."""
