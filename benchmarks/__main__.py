"""Runs the benchmarks in turn, each in a process of its own."""

import argparse
import os
import subprocess
import sys

from benchmarks.measuring import processor

NAMES = (
    "streaming",
    "port",
    "precision",
    "int8",
    "auto",
    "quantize",
    "gate",
    "fleet",
    "startup",
    "preprocess",
)
DATA = {
    "sst2": ("precision", "int8", "auto", "quantize"),
    "resnet50": ("int8",),
    "photos": ("int8",),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench ARGS=…", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--sst2", help="an .npz of input_ids, attention_mask and label")
    parser.add_argument("--resnet50", help="a model from `image` (0 to 255) to `logits`")
    parser.add_argument("--photos", help="an .npz of image and label")
    options = parser.parse_args()
    print(processor())
    failed = []
    for name in options.only:
        print(f"\n## {name}", flush=True)
        keys = [key for key, users in DATA.items() if name in users and getattr(options, key)]
        data = [f"--{key}={getattr(options, key)}" for key in keys]
        command = [sys.executable, "-m", f"benchmarks.{name}", *data]
        if subprocess.run(command, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}).returncode:
            failed.append(name)
    return len(failed)


sys.exit(main())
