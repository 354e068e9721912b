"""A row of docs/dev/scores.md: what compare_modules blames in ports of pretrained models.

Needs `pip install transformers`. Arguments choose among the models: smollm2, gpt2, resnet50.
A port gets all its bugs at once, or with --alone one at a time, which takes eight times as long.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from porting_bugs import Bug, gpt_bugs, llama_bugs, resnet_bugs
from porting_models import GPT, Llama, ResNet
from torch import nn

import torchclose

TEXT = "One weight may be transposed, or a scale forgotten, and every later layer inherits it."


class Subject(NamedTuple):
    """A pretrained model, a right port of it, their input, and the bugs to plant in the port."""

    reference: nn.Module
    port: nn.Module
    inputs: torch.Tensor
    bugs: list[Bug]


def language_model(name: str) -> tuple[nn.Module, torch.Tensor]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model.eval(), tokenizer(TEXT, return_tensors="pt").input_ids


def smollm2() -> Subject:
    model, tokens = language_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    port = Llama(model, base=100_000)
    return Subject(model, port, tokens, llama_bugs(port))


def gpt2() -> Subject:
    model, tokens = language_model("openai-community/gpt2")
    return Subject(model, port := GPT(model), tokens, gpt_bugs(port))


def resnet50() -> Subject:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    noise = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    images = nn.functional.interpolate(noise, size=64, mode="bicubic")
    return Subject(model.eval(), port := ResNet(model), images, resnet_bugs(port))


def trial(subject: Subject, expected: nn.Module | Path, bugs: list[Bug]) -> tuple[int, int]:
    """Plants the bugs, and counts those whose layers are blamed, and the other blamed layers."""
    with ExitStack() as planted:
        for bug in bugs:
            planted.enter_context(bug.planted(subject.port))
        result = torchclose.compare_modules(subject.port, expected, subject.inputs)
    blamed, layers = {layer.name for layer in result.wrong}, {bug.layer for bug in bugs}
    if blamed != layers:
        print(f"Missed {layers - blamed}, blamed {blamed - layers}:\n{result}", file=sys.stderr)
    return sum(bug.layer in blamed for bug in bugs), len(blamed - layers)


def cells(subject: Subject, expected: nn.Module | Path, alone: bool) -> Iterator[str]:
    """Yields a row's results: the right port's verdict, the bugs placed, and the others blamed."""
    yield "FAILS" if trial(subject, expected, [])[1] else "passes"
    groups = [[bug] for bug in subject.bugs] if alone else [subject.bugs]
    trials = [trial(subject, expected, bugs) for bugs in groups]
    yield f"{sum(placed for placed, _ in trials)} of {len(subject.bugs)}"
    yield str(sum(others for _, others in trials))


def rows(subject: Subject, alone: bool) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "reference.safetensors")
        torchclose.record(subject.reference, recording, subject.inputs)
        for dtype in "float32", "bfloat16":
            subject.port.to(getattr(torch, dtype))
            for kind, expected in ("live", subject.reference), ("recorded", recording):
                yield [dtype, kind, *cells(subject, expected, alone)]


if __name__ == "__main__":
    subjects = {subject.__name__: subject for subject in (smollm2, gpt2, resnet50)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--alone", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.models) - subjects.keys():
        parser.error(f"expected models among {', '.join(subjects)}, but got {', '.join(unknown)}")
    print("| model | port | reference | right port | bugs placed | others blamed |")
    print("| --- " * 6 + "|")
    for name in options.models or subjects:
        for row in rows(subjects[name](), options.alone):
            print(f"| {' | '.join([name, *row])} |", flush=True)
