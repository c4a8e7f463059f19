# The transform alone. It makes the rows to train on, and is later put in front of the model.
output: ../../serving
exports:
  - name: dear-features
    preprocess: {fn: ../models/flats.py:preprocessing_fn, data: ../data/flats.csv}
    served: false
