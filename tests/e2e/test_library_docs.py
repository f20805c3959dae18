"""Builds the examples of docs/library.md against the installed library, and runs them."""

import re
import subprocess
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "library.md"


def test_examples_print_what_their_comments_say(bin_dir, tmp_path):
    def run(*command):
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    (recipe,) = re.findall(r"```cmake\n(.*?)```", PAGE.read_text(), re.S)
    examples = re.findall(r"```cpp\n(.*?)```", PAGE.read_text(), re.S)
    assert examples
    project = "cmake_minimum_required(VERSION 3.22)\nproject(Examples CXX)\n"
    for i, example in enumerate(examples):
        (tmp_path / f"app{i}.cc").write_text(example)
        project += f"add_executable(app{i} app{i}.cc)\n" + recipe.replace("(app ", f"(app{i} ")
    (tmp_path / "CMakeLists.txt").write_text(project)

    run("cmake", "--install", bin_dir.parent, "--component", "dev", "--prefix", "prefix")
    run("cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", "build")
    for i, example in enumerate(examples):
        assert run(f"build/app{i}") == re.search(r"std::cout.*// (.*\n)", example).group(1)
