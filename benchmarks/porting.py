"""The table of docs/porting.md: what compare_modules blames in ports of two pretrained models.

Needs `pip install transformers timm`. Arguments choose among the models: smollm2, resnet18.
"""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import torchclose

TEXT = (
    "When a model moves to new code, its outputs rarely match at first. One weight may be "
    "transposed, or a scale forgotten, and every later layer inherits the mistake."
)


class Bug(NamedTuple):
    what: str
    module: str
    attribute: str
    change: Callable[[Any], Any]  # the attribute's new value, from the module
    shows_at: str = ""  # below or beside the module, if the bug is in the code between modules

    @property
    def layer(self) -> str:
        return f"{self.module}.{self.shows_at}".rstrip(".")

    def planted(self, port: nn.Module) -> AbstractContextManager[Any]:
        module = port.get_submodule(self.module)
        value = self.change(module)
        for table in module._parameters, module._buffers:
            if self.attribute in table:
                return mock.patch.dict(table, {self.attribute: value})
        return mock.patch.dict(vars(module), {self.attribute: value})


class Subject(NamedTuple):
    reference: nn.Module
    inputs: torch.Tensor
    variants: dict[str, Callable[[nn.Module], Any]]  # changes that keep a port correct
    bugs: list[Bug]


def decoder_layer(layer: nn.Module, skip: float = 1, branch: float = 1) -> Callable[..., Any]:
    def forward(x: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        x = skip * x + layer.self_attn(hidden_states=layer.input_layernorm(x), **kwargs)[0]
        return x + branch * layer.mlp(layer.post_attention_layernorm(x))

    return forward


def summed_gate(mlp: nn.Module) -> Callable[..., Any]:
    return lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) + mlp.up_proj(x))


def interleaved(linear: nn.Module) -> torch.Tensor:
    return linear.weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)


def without_last_rows(linear: nn.Module) -> torch.Tensor:
    return functional.pad(linear.weight[:-128], (0, 0, 0, 128))


def smollm2() -> Subject:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, at = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers."
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    slower = 10 ** torch.arange(0, 1, 1 / 32)
    bugs = [
        Bug("scaled embedding", "model.embed_tokens", "weight", lambda m: m.weight * 24),
        Bug("RoPE base", "model.rotary_emb", "inv_freq", lambda m: m.inv_freq * slower),
        Bug("GELU for SiLU", at + "5.mlp.act_fn", "forward", lambda _: functional.gelu),
        Bug("attention scale", at + "7.self_attn", "scaling", lambda m: 2 * m.scaling, "o_proj"),
        Bug("1 + weight", at + "9.input_layernorm", "weight", lambda m: 1 + m.weight),
        Bug("transposed", at + "12.self_attn.o_proj", "weight", lambda m: m.weight.T),
        Bug("interleaved heads", at + "14.self_attn.q_proj", "weight", interleaved),
        Bug("half a branch", at + "17", "forward", lambda m: decoder_layer(m, branch=0.5)),
        Bug("no causal mask", at + "20.self_attn", "is_causal", lambda _: False, "o_proj"),
        Bug(
            "no residual",
            at + "22",
            "forward",
            lambda m: decoder_layer(m, skip=0),
            "post_attention_layernorm",
        ),
        Bug("sum for product", at + "25.mlp", "forward", summed_gate, "down_proj"),
        Bug("rows not loaded", at + "28.mlp.up_proj", "weight", without_last_rows),
    ]
    variants = {"eager attention": lambda port: port.set_attn_implementation("eager")}
    return Subject(model, tokens, variants, bugs)


def basic_block(block: nn.Module) -> Callable[..., Any]:
    return lambda x: block.act2(block.bn2(block.conv2(block.act1(block.bn1(block.conv1(x))))))


def resnet18() -> Subject:
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    noise = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    images = functional.interpolate(noise, size=128, mode="bicubic")
    bugs = [
        Bug("BGR for RGB", "conv1", "weight", lambda m: m.weight.flip(1)),
        Bug("average for maximum", "maxpool", "forward", lambda _: nn.AvgPool2d(3, 2, 1)),
        Bug("flipped kernel", "layer1.0.conv2", "weight", lambda m: m.weight.flip(2, 3)),
        Bug("training mode", "layer1.1.bn1", "training", lambda _: True),
        Bug(
            "deviation for variance", "layer2.0.bn2", "running_var", lambda m: m.running_var.sqrt()
        ),
        Bug("no residual", "layer2.1", "forward", basic_block, "act2"),
        Bug("leaky ReLU", "layer3.0.act1", "forward", lambda _: nn.LeakyReLU(0.2)),
        Bug("transposed", "layer3.1.conv1", "weight", lambda m: m.weight.transpose(0, 1)),
        Bug("no bias", "layer4.0.downsample.1", "bias", lambda m: 0 * m.bias),
        Bug("circular padding", "layer4.1.conv2", "padding_mode", lambda _: "circular"),
        Bug(
            "maximum for average", "global_pool.pool", "forward", lambda _: nn.AdaptiveMaxPool2d(1)
        ),
        Bug("classes off by one", "fc", "weight", lambda m: m.weight.roll(1, 0)),
    ]
    variants = {"channels last": lambda port: port.to(memory_format=torch.channels_last)}
    return Subject(model, images, variants, bugs)


def trial(subject: Subject, port: nn.Module, bugs: Sequence[Bug]) -> tuple[bool, float, float]:
    """Whether just the bugs are blamed, their fewest roundings, and the most of other layers."""
    with ExitStack() as planted, torch.no_grad():
        for bug in bugs:
            planted.enter_context(bug.planted(port))
        result = torchclose.compare_modules(port, subject.reference, subject.inputs)
    names = [bug.layer for bug in bugs]
    is_exact = [layer.name for layer in result.wrong] == names
    if not is_exact:
        print(f"With {[bug.what for bug in bugs]}:\n{result}", file=sys.stderr)
    fewest = min((x.roundings for x in result.layers if x.name in names), default=0)
    return is_exact, fewest, max(x.roundings for x in result.layers if x.name not in names)


def cells(subject: Subject, dtype: torch.dtype) -> Iterator[str]:
    port, bugs = copy.deepcopy(subject.reference).to(dtype), subject.bugs
    alone = [trial(subject, port, [bug]) for bug in bugs]
    half = len(bugs) // 2
    pairs = [trial(subject, port, pair) for pair in zip(bugs[:half], bugs[half:], strict=True)]
    correct = [trial(subject, port, [])]
    for change in subject.variants.values():
        change(port)
        correct.append(trial(subject, port, []))
    for trials in correct, alone, pairs:
        yield f"{sum(is_exact for is_exact, _, _ in trials)} of {len(trials)}"
    yield f"{max(most for _, _, most in correct + alone + pairs):.2g}"
    yield f"{min(fewest for _, fewest, _ in alone):.3g}"


if __name__ == "__main__":
    subjects = {subject.__name__: subject for subject in (smollm2, resnet18)}
    if unknown := set(sys.argv[1:]) - subjects.keys():
        sys.exit(f"expected models among {', '.join(subjects)}, but got {', '.join(unknown)}")
    print("| model | port | correct | one bug | two bugs | highest right | lowest wrong |")
    print("| --- " * 7 + "|")
    for name in sys.argv[1:] or subjects:
        subject = subjects[name]()
        for dtype in torch.float32, torch.bfloat16:
            row = [name, str(dtype).removeprefix("torch."), *cells(subject, dtype)]
            print(f"| {' | '.join(row)} |", flush=True)
