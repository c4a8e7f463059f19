"""Steps on stored weights: restore, blend, average, remap and fine-tune, with no model code."""
