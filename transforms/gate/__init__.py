"""The gate: does the result answer as the source did?

`calls` decides what to ask, `subject` asks it through the `loaders`, `compare` judges the answers,
and `check` puts these together.
"""
