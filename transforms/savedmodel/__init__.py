"""A SavedModel as protos: reading it, finding its state, pruning it and writing it."""
