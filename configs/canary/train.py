"""Trains on transformed rows, and publishes a version that takes raw ones. run.sh calls it."""

import sys

import keras
import pyarrow.parquet as pq

import export_pipeline

rows_file, transform, epochs = sys.argv[1], sys.argv[2], int(sys.argv[3])
table = pq.read_table(rows_file)
rows = {name: table[name].to_numpy() for name in ("area", "district", "period")}

keras.utils.set_random_seed(0)
inputs = {name: keras.Input((1,), dtype=rows[name].dtype.name, name=name) for name in rows}
terms = [keras.layers.Dense(1)(inputs["area"])] + [
    keras.layers.Flatten()(keras.layers.Embedding(4, 1)(inputs[name]))
    for name in ("district", "period")
]
model = keras.Model(inputs, {"dear": keras.activations.sigmoid(keras.layers.Add()(terms))})
model.compile(keras.optimizers.Adam(0.2), "binary_crossentropy")

publish = export_pipeline.Publish(
    "serving/dear",
    preprocess={"from": transform},
    samples="configs/data/flats.csv",  # A real job holds some rows out for this.
    label="dear",
    metadata={"epochs": epochs},
)
model.fit(rows, {"dear": table["dear"].to_numpy()}, epochs=epochs, callbacks=[publish], verbose=0)
