"""Runs clang-tidy on source files, in parallel, and remembers which ones passed.

A pass is remembered under a hash of all that can change it: clang-tidy's version and settings, the
compiler flags, and the text of the file and of every header that it includes. Headers are checked
through the files that include them.
"""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"


def read_flags() -> dict[Path, list[str]]:
    """Each file's flags. Of a kernel's builds, one for each instruction set, the last is kept."""
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = words[1 : words.index("-o")]
    return flags


def flags_outside_the_build(known: dict[Path, list[str]]) -> list[str]:
    """For benchmarks, fuzzers and examples: every include folder that the build uses."""
    folders = {
        words[i + 1] for words in known.values() for i, w in enumerate(words) if w == "-isystem"
    }
    system = [word for folder in sorted(folders) for word in ("-isystem", folder)]
    return ["-std=c++20", "-Wall", "-fopenmp", f"-I{ROOT}", *system]


@functools.cache
def digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def fingerprint(source: Path, flags: list[str], version: str) -> str | None:
    rule = subprocess.run(["c++", *flags, "-M", source], capture_output=True, text=True)
    if rule.returncode != 0:
        return None
    files = shlex.split(rule.stdout.replace("\\\n", " "))[1:]
    parts = [version, digest(str(ROOT / ".clang-tidy")), *flags, *files, *map(digest, files)]
    return hashlib.sha256("\n".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def check(source: Path, flags: list[str], version: str, cache: Path) -> bool:
    key = fingerprint(source, flags, version)
    if key and (cache / key).exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags, "-Wno-unknown-warning-option"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    elif key:
        (cache / key).touch()
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument(
        "--include", action="append", default=[], help="for files outside the build"
    )
    parser.add_argument("--skip", type=Path, help="a file whose headers are not installed")
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)

    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    flags = read_flags()
    other = flags_outside_the_build(flags) + [f"-isystem{folder}" for folder in args.include]
    if args.skip in args.files:
        print(f"Skipping {args.skip}, whose headers are not installed")
        args.files.remove(args.skip)
    sources = sorted(filter(Path.exists, {f.resolve().with_suffix(".cc") for f in args.files}))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(
            pool.map(lambda s: check(s, flags.get(s, other), version, args.cache), sources)
        )
    print(f"{passed} of {len(sources)} source files are clean")
    return int(passed < len(sources))


if __name__ == "__main__":
    sys.exit(main())
