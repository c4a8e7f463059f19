"""Runs the benchmarks in turn, each in a process of its own."""

import argparse
import os
import subprocess
import sys

from benchmarks.measuring import processor

NAMES = ("streaming", "precision", "auto", "quantize", "gate", "fleet", "startup", "preprocess")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make bench ARGS=…", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--sst2", help="an .npz of input_ids, attention_mask and label")
    options = parser.parse_args()
    print(processor())
    failed = []
    for name in options.only:
        print(f"\n## {name}", flush=True)
        data = (
            ["--sst2", options.sst2]
            if options.sst2 and name in ("precision", "auto", "quantize")
            else []
        )
        command = [sys.executable, "-m", f"benchmarks.{name}", *data]
        if subprocess.run(command, env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}).returncode:
            failed.append(name)
    return len(failed)


sys.exit(main())
