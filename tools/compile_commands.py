"""Prints a compile_commands.json for the files that are named.

The build compiles the adapter as one unit, and Clang cannot read every CUDA toolkit. Here each
file stands alone, and the .cu files are C++, through the tests' stand-in for CUDA.
"""

import importlib.util
import json
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    torch = importlib.util.find_spec("torch") or sys.exit("Install torch first: make build")
    folders = [Path(torch.origin).with_name("include"), sysconfig.get_path("include")]
    if nvcc := shutil.which("nvcc"):
        folders.append(Path(nvcc).parents[1] / "include")
    command = ["c++", "-xc++", "-std=c++20", "-Itests/cuda_host", "-Icsrc"]
    command += [f"-isystem{folder}" for folder in folders]
    entries = [
        {"directory": str(ROOT), "file": file, "arguments": [*command, "-c", file]}
        for file in sys.argv[1:]
    ]
    print(json.dumps(entries, indent=1))
