"""tf.Transform's analysis, which turns `preprocess: {fn, data}` into `preprocess: {from}`.

`analyse` and `cache` run in the launcher. The rest runs in a child, because importing
tf.Transform changes the whole process.
"""
