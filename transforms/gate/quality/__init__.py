"""How well a model predicts the labels, beside its source and the live version."""
