"""Reads the machine code that nvcc made of a kernel, and finds the path that most steps take."""

import re
import subprocess
from importlib.metadata import files

WIDE_LOAD = re.compile(r"LDG\.E\.128")
# Only a declined pack calls the rule, and only a poll or a meeting has a barrier.
_RARE = re.compile(r"CALL|LDG\.E(?!\.128)|BAR\.|B2R|EXIT")


def disassemble(cubin):
    """The lines of each walk, by its C++ name without namespaces and spaces."""
    nvdisasm = next(file for file in files("triton") if file.name == "nvdisasm").locate()
    text = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    sections = dict(re.findall(r"^\.text\.(\w*walk_\w+):$(.*?)(?=^//-|\Z)", text, re.M | re.S))
    names = subprocess.check_output(["c++filt", *sections], text=True).splitlines()
    return {
        re.sub(r"\w+::| ", "", name): re.findall(r"^(\.L_\w+:)|/\*\w+\*/\s+(.*?) ?;", code, re.M)
        for name, code in zip(names, sections.values(), strict=True)
    }


def _blocks(lines):
    """Runs of instructions without a branch, and the numbers of those that can follow each."""
    blocks, starts = [[]], {}
    for label, instruction in lines:
        if label:
            starts[label[:-1]] = len(blocks)
            blocks.append([])
        else:
            blocks[-1].append(instruction)
            if re.search(r"\bBRA\b", instruction):
                blocks.append([])
    following = []
    for number, block in enumerate(blocks):
        last = block[-1] if block else ""
        targets = [starts[label] for label in re.findall(r"BRA.*\((\.L_\w+)\)", last)]
        falls_through = not re.match(r"BRA `", last) and number + 1 < len(blocks)
        following.append(targets + [number + 1] * falls_through)
    return blocks, following


def common_path(lines):
    """The longest way once around the main loop that meets no call and no barrier.

    The main loop is where most 16-byte loads stand together. Predicated instructions all count.
    """
    blocks, following = _blocks(lines)
    loads = max(range(len(blocks)), key=lambda n: len(WIDE_LOAD.findall(" ".join(blocks[n]))))

    def ways_back(path):
        for number in following[path[-1]]:
            if number == loads:
                yield [instruction for visited in path for instruction in blocks[visited]]
            elif number not in path and not _RARE.search(" ".join(blocks[number])):
                yield from ways_back([*path, number])

    return max(ways_back([loads]), key=len)
