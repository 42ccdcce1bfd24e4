"""Prints the tables of results files, or writes them and the plot into the performance page."""

import argparse
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import tables

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def read(files: Iterable[Path]) -> dict[str, Any]:
    return {name: part for file in files for name, part in json.loads(file.read_bytes()).items()}


def filled(page: str, results: dict[str, Any]) -> str:
    """The page with each part's table between `<!-- part -->` and `<!-- end -->`."""

    def table(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{tables.TABLES[match[1]](results[match[1]]['rows'])}\n<!-- end -->"

    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def plot(part: dict[str, Any], file: Path) -> None:
    from matplotlib.figure import Figure

    rows, figure = part["rows"], Figure(figsize=(7, 3.4), layout="constrained")
    axes, batches = figure.subplots(), tables.values(rows, "m")
    for peer, name in (("nvfp4", "jax-nvfp4"), ("humming", "Humming (PyTorch)")):
        speeds = [
            tables.time_of(rows, peer="bf16", m=m) / tables.time_of(rows, peer=peer, m=m) for m in batches
        ]
        axes.plot(batches, speeds, marker="o", label=name)
    axes.axhline(1, color="gray", linestyle="--", label="cuBLAS bf16")
    axes.set(xscale="log", xlabel="M (rows of x)", ylabel="Speed over bf16", ylim=(0, None))
    axes.set_title(f"NVFP4 weights, bf16 activations, {part['environment']['card']}")
    axes.set_xticks(batches, map(str, batches))
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument(
        "--write", action="store_true", help="update docs/performance.md; needs every part on it"
    )
    args = parser.parse_args()
    results = read(args.results)
    if args.write:
        PAGE.write_text(filled(PAGE.read_text("utf-8"), results), "utf-8")
        plot(results["shapes"], PAGE.with_suffix(".png"))
        return
    for name, part in results.items():
        if part["rows"]:
            print(f"{name}\n\n{tables.TABLES[name](part['rows'])}\n")


if __name__ == "__main__":
    main()
