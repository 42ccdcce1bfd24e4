"""Times the kernels beside their peers, and writes JSON. Humming joins in when it is installed."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks import codec, cpu, einsums, layers, matmul, moe, results, sm120, stack, timing, training

PARTS = {
    part.__name__: part
    for part in (
        stack.stack,
        einsums.einsums,
        codec.codec,
        matmul.shapes,
        matmul.fp8,
        moe.moe,
        matmul.onnxruntime,
        matmul.dtypes,
        matmul.models,
        matmul.sweep,
        layers.layers,
        training.gradients,
        training.ragged_gradients,
        training.lora,
        sm120.sm120,
        cpu.cpu,
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12} {part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--out", type=Path, required=True, help="a JSON file; the parts not run stay in it")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="leave out a peer")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part named {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")

    failed = []
    for name in args.parts or PARTS:
        try:
            cases = [case for case in PARTS[name]() if case.label.get("peer") not in args.skip]
            if not cases and not args.parts:
                continue
            rows = results.record(args.out, name, timing.measure(cases))
        except Exception:
            traceback.print_exc()
            rows = []
        if not rows or not all("failed" not in row and row.get("error", 0) < 0.01 for row in rows):
            failed.append(name)
    if failed:
        print(f"Cases failed or gave wrong values in: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
