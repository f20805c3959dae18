"""What the suites share: their common options, and writing tables, JSON and charts."""

import argparse
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from . import ROOT

TITLES = {
    "cuboid": "Cuboid",
    "onednn": "oneDNN",
    "pytorch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "tensorflow": "TensorFlow",
    "openvino": "OpenVINO",
    "eigen": "Eigen",
}


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="a folder")
    return parser


def number(value: float | None, suffix: str = "") -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return "–"
    decimals = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:.{max(decimals, 0)}f}{suffix}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def chart(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """An SVG with one bar for each speed-up, and a line where Cuboid only equals the peer."""
    left, width, pitch = 160, 540, 17
    scale = width / max(1, *(ratio for bars in groups.values() for ratio in bars.values()))
    parts, y = [], 34
    for group, bars in groups.items():
        parts.append(f'<text x="10" y="{y + 14}" font-weight="bold">{escape(group)}</text>')
        y += 22
        for name, ratio in bars.items():
            colour, end = "#3b7dd8" if ratio >= 1 else "#d8743b", left + ratio * scale
            parts += [
                f'<text x="{left - 8}" y="{y + 11}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{left}" y="{y}" width="{end - left:.1f}" height="13" fill="{colour}"/>',
                f'<text x="{max(end, left + scale) + 5:.1f}" y="{y + 11}">{ratio:.2f}×</text>',
            ]
            y += pitch
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{y + 26}" '
            'font-family="sans-serif" font-size="12" fill="#222">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="10" y="22" font-size="15">{escape(title)}</text>',
            *parts,
            f'<path d="M{left + scale:.1f} 50V{y + 2}" stroke="#222" stroke-dasharray="3"/>',
            f'<text x="{left + scale:.1f}" y="{y + 16}" text-anchor="middle">equal</text>',
            "</svg>\n",
        ]
    )


def write(
    args: argparse.Namespace, suite: str, sections: Sequence[str], data: object, svg: str = ""
) -> None:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{found.group(1) if found else os.uname().machine}, {args.threads} threads."
    text = "\n\n".join([machine, *sections]) + "\n"
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{suite}.md").write_text(text)
    (args.out / f"{suite}.json").write_text(json.dumps({"machine": machine, "results": data}))
    if svg:
        (args.out / f"{suite}.svg").write_text(svg)
    print(f"\n{text}\nWritten to {args.out / suite}.*")
