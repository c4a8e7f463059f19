import os

from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# tf.Transform would otherwise switch `tf.keras` for every later test in the process.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "0")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
