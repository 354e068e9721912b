"""The table of docs/porting.md: what compare_modules blames in ports of pretrained models.

Needs `pip install transformers`. Arguments choose among the models: smollm2, gpt2, resnet50.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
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


def is_placed(subject: Subject, expected: nn.Module | Path, bug: Bug | None) -> bool:
    """Whether the bug's layer is blamed, and no other."""
    with bug.planted(subject.port) if bug else nullcontext():
        result = torchclose.compare_modules(subject.port, expected, subject.inputs)
    is_exact = [layer.name for layer in result.wrong] == ([bug.layer] if bug else [])
    if not (bug and is_exact):
        print(f"With {bug.what if bug else 'no bug'}:\n{result}\n", file=sys.stderr)
    return is_exact


def cells(subject: Subject, recording: Path) -> Iterator[str]:
    for expected in subject.reference, recording:
        yield "passes" if is_placed(subject, expected, None) else "FAILS"
        placed = sum(is_placed(subject, expected, bug) for bug in subject.bugs)
        yield f"{placed} of {len(subject.bugs)}"


if __name__ == "__main__":
    subjects = {subject.__name__: subject for subject in (smollm2, gpt2, resnet50)}
    if unknown := set(sys.argv[1:]) - subjects.keys():
        sys.exit(f"expected models among {', '.join(subjects)}, but got {', '.join(unknown)}")
    print("| model | port | right, live | bugs, live | right, recorded | bugs, recorded |")
    print("| --- " * 6 + "|")
    for name in sys.argv[1:] or subjects:
        subject = subjects[name]()
        with tempfile.TemporaryDirectory() as folder:
            recording = Path(folder, "reference.safetensors")
            torchclose.record(subject.reference, recording, subject.inputs)
            for dtype in torch.float32, torch.bfloat16:
                subject.port.to(dtype)
                row = [name, str(dtype).removeprefix("torch."), *cells(subject, recording)]
                print(f"| {' | '.join(row)} |", flush=True)
