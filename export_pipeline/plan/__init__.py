"""Decides what each export reads and whether it has to run, without TensorFlow or Beam."""
