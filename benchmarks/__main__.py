"""Run the inference and pipeline benchmarks on the same images: `python -m benchmarks [IMAGES]`."""

import subprocess
import sys

for benchmark in ("inference", "pipeline"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{benchmark}", *sys.argv[1:]], check=True)
