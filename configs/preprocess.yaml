# From a CSV file to a served bundle: clients send raw columns, and the model scales them itself.
output: ../serving
defaults:
  preprocess: {fn: models/flats.py:preprocessing_fn, data: data/flats.csv}
  samples: data/flats.csv
exports:
  - name: flats
    source: models/flats.py:build
    depends_on: []
    label: dear
  - name: flats-transform  # Without a source: the same analysis alone, to train the next model with.
