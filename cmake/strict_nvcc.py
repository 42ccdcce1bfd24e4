"""Runs an nvcc command, and fails it if ptxas reports that it made a kernel slow.

ptxas only mentions register spills and serialized `wgmma` instructions (C7510 to C7515) in passing, and
either can halve a kernel's speed. Its whole report is kept beside the object file, as `<object>.ptxas`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

_SLOW = re.compile(r"\b[1-9]\d* bytes spill|\(C751[0-5]\)")
_ROUTINE = re.compile(r"ptxas info|\s+\d+ bytes stack frame")


def slow_kernels(report: str) -> list[str]:
    """The lines of a `ptxas -v` report that tell of a slow kernel, each after the line that names it."""
    found, kernel = [], ""
    for line in report.splitlines():
        if "Compiling entry function" in line:
            kernel = line
        elif _SLOW.search(line):
            found.append(f"{kernel}\n{line}" if "spill" in line else line)
    return found


def main(command: list[str]) -> int:
    compiled = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = Path(command[command.index("-o") + 1])
    output.with_name(output.name + ".ptxas").write_text(compiled.stdout)
    slow = slow_kernels(compiled.stdout)
    for line in [line for line in compiled.stdout.splitlines() if not _ROUTINE.match(line)] + slow:
        print(line)
    if slow and not os.environ.get("JAX_NVFP4_ALLOW_SLOW_KERNELS"):
        print(
            "error: the kernels above would be right but slow. JAX_NVFP4_ALLOW_SLOW_KERNELS=1 accepts them."
        )
        output.unlink(missing_ok=True)
        return 1
    return compiled.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
