#!/bin/sh
# From raw rows to a canary and its promotion. Run it from the folder above configs/.
set -eu

export-pipeline run configs/canary/features.yaml
export-pipeline predict serving/dear-features/1 configs/data/flats.csv serving/train.parquet --keep=listing

python configs/canary/train.py serving/train.parquet serving/dear-features/1 5
export-pipeline promote serving/dear stable

# A longer training is published, if it is no worse, and is not served until it is promoted.
# No server runs here. With one, leave out --wait.
python configs/canary/train.py serving/train.parquet serving/dear-features/1 20
export-pipeline promote serving/dear canary --wait=0
export-pipeline versions serving/dear

export-pipeline promote serving/dear stable --wait=0
export-pipeline versions serving/dear
