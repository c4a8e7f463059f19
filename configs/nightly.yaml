# A nightly retrain. Monday's is published. On Tuesday, one island's log has two species swapped:
#   export-pipeline run configs/nightly.yaml
#   NIGHT=tuesday export-pipeline run configs/nightly.yaml
# That model is refused, and Monday's goes on being served. The birds and islands are made up.
output: ../serving
exports:
  - name: penguins
    source: models/penguins.py:train
    samples: data/penguins_held_out.csv
    label: species
    slices: [island]
    quality:
      accuracy: {at_least: 0.8}
