# One export for each weights step. The checkpoints hold an `online` and a `target` model.
output: ../serving
defaults:
  source: models/mood.py:build
exports:
  - name: mood-restored  # The online half of the newest checkpoint.
    weights:
      - restore: {from: data/mood_checkpoints, scope: online}

  - name: mood-blended  # Three parts target, one part online.
    weights:
      - restore: {from: data/mood_checkpoints, scope: target}
      - blend: {with: data/mood_checkpoints, scope: online, rate: 0.25}

  - name: mood-averaged
    weights:
      - average: {from: data/mood_checkpoints, last: 2, scope: online}

  - name: mood-new-words  # Last month's model, with this month's vocabulary.
    weights:
      - restore: {from: data/mood_checkpoints, scope: online}
      - remap_vocabulary:
          variable: embedding
          old: data/mood_words.txt
          new: data/mood_words_new.txt
      - finetune:
          data: data/reviews.csv
          label: liked
          loss: sparse_categorical_crossentropy
          learning_rate: 0.05
          steps: 40

  - name: mood-synced  # A checkpoint to go on training from, with its target brought up to date.
    source: data/mood_checkpoints
    format: checkpoint
    weights:
      - blend: {scope: online, into: target, rate: 1}

  - name: mood-mixed  # A Keras file that trains in mixed precision, with loss scaling.
    source: models/mood.py:build_keras
    format: keras
    precision: mixed_float16
