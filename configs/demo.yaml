# A small text model, with a vocabulary file, a lookup table and an embedding, at half its size.
output: ../serving
exports:
  - name: reviews
    source: models/reviews.py:build
    depends_on: [data/review_words.txt]  # All that it reads: a second run need not trace it.
    precision: float16
    samples: data/reviews.csv
    label: liked
    max_accuracy_drop: 0
