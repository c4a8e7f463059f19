# DistilBERT SST-2 at half its size. It downloads 268 MB from the Hugging Face hub, once,
# and needs the `hub` extra.
output: ../serving
exports:
  - name: sentiment
    source: models/sentiment.py:build
    precision: float16
    samples: data/sentiment.jsonl  # Made-up, model-labelled sentences, as BERT's uncased tokens.
    label: label
    max_accuracy_drop: 0
