"""A row of docs/dev/scores.md: small bugs in bfloat16 ports of models of transformers and timm.

Needs `pip install transformers timm`, and downloads nothing. Each model has two narrow layers and
random weights. The port is the same class with the other kind of attention, and a bug is one other
setting or one changed weight. Arguments choose among the models.
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import nn

import torchclose

Change = dict[str, Any] | Callable[[Any], object]  # of the configuration, or of the finished port


class Case(NamedTuple):
    """One model, its inputs, and the bugs to plant in its port, one at a time."""

    build: Callable[..., nn.Module]  # takes whether it is the port, and other settings
    inputs: dict[str, torch.Tensor]
    bugs: list[tuple[Change, str]]  # each with a pattern that all blamed layers must match


def hub(kind: str, task: str = "AutoModel", **settings: Any) -> Callable[..., nn.Module]:
    """Returns the builder of a model of transformers, whose port has eager attention."""

    def build(is_port: bool, **changes: Any) -> nn.Module:
        config = transformers.AutoConfig.for_model(kind, **settings | changes)
        attention = {"attn_implementation": "eager"} if is_port else {}
        return getattr(transformers, task).from_config(config, **attention)

    return build


def vision(name: str, **settings: Any) -> Callable[..., nn.Module]:
    """Returns the builder of a model of timm, whose port has no fused attention."""

    def build(is_port: bool, **changes: Any) -> nn.Module:
        timm.layers.set_fused_attn(not is_port)
        return timm.create_model(name, num_classes=10, **settings | changes)

    return build


def setting(pattern: str, **values: Any) -> Callable[[nn.Module], None]:
    """Returns the bug that sets attributes of each module whose name matches the pattern."""

    def change(port: nn.Module) -> None:
        for name, module in port.named_modules():
            if re.search(pattern, name):
                vars(module).update(values)

    return change


def cleared(name: str, rows: slice = slice(None)) -> Callable[[nn.Module], object]:
    """Returns the bug that sets these rows of a parameter to zero."""
    return lambda port: port.get_parameter(name).data[rows].zero_()


def rope(theta: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


torch.manual_seed(0)
TOKENS = {"input_ids": torch.randint(3, 60, (3, 21))}
IMAGES = {"x": torch.randn(2, 3, 32, 32)}
SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"task": "AutoModelForCausalLM", "num_key_value_heads": 2, "head_dim": 16, **SIZES}
T5 = {"vocab_size": 99, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
CASES = {
    "llama": Case(
        hub("llama", **DECODER),
        TOKENS,
        [
            ({"rms_norm_eps": 1e-5}, "norm"),
            (rope(10_100.0), "rotary"),
            (setting("1.self_attn$", scaling=0.245), "1.self_attn"),
            (cleared("model.embed_tokens.weight", slice(90, 99)), "embed"),
        ],
    ),
    "mistral": Case(
        hub("mistral", sliding_window=19, **DECODER),
        TOKENS,
        [({"sliding_window": 20}, "self_attn"), ({"sliding_window": None}, "self_attn")],
    ),
    "gemma2": Case(
        hub("gemma2", attn_logit_softcapping=None, query_pre_attn_scalar=16, **DECODER),
        TOKENS,
        [
            ({"hidden_activation": "gelu"}, "act_fn"),
            ({"final_logit_softcapping": None}, "^$"),
            ({"attn_logit_softcapping": 50.0}, "self_attn"),
            ({"query_pre_attn_scalar": 17}, "self_attn"),
        ],
    ),
    "mixtral": Case(
        hub("mixtral", num_local_experts=4, **DECODER),
        TOKENS,
        [
            ({"rms_norm_eps": 1e-6}, "norm"),
            ({"hidden_act": "quick_gelu"}, "experts"),
            (cleared("model.layers.1.mlp.experts.down_proj", slice(3, 4)), "1.mlp.experts"),
        ],
    ),
    "gpt2": Case(
        hub("gpt2", "AutoModelForCausalLM", **SIZES),
        TOKENS,
        [
            ({"activation_function": "gelu"}, "act"),
            ({"layer_norm_epsilon": 1e-6}, "ln_"),
            ({"scale_attn_by_inverse_layer_idx": True}, "1.attn"),
            (cleared("transformer.h.0.mlp.c_fc.bias"), "0.mlp.c_fc"),
            (cleared("transformer.wpe.weight", slice(512, None)), "wpe"),
        ],
    ),
    "bert": Case(
        hub("bert", **SIZES),
        TOKENS | {"attention_mask": (torch.arange(21) < torch.tensor([[21], [9], [14]])).long()},
        [
            ({"layer_norm_eps": 1e-5}, "LayerNorm"),
            ({"hidden_act": "gelu_new"}, "act_fn"),
            (cleared("embeddings.token_type_embeddings.weight", slice(1, 2)), "token_type"),
        ],
    ),
    "t5": Case(
        hub("t5", "AutoModelForSeq2SeqLM", feed_forward_proj="gated-gelu", **T5),
        TOKENS | {"decoder_input_ids": torch.randint(3, 60, (3, 13))},
        [
            ({"layer_norm_epsilon": 1e-5}, "layer_norm"),
            ({"relative_attention_max_distance": 64}, "SelfAttention"),
            ({"dense_act_fn": "gelu", "feed_forward_proj": "gated-quick_gelu"}, "act"),
        ],
    ),
    "vit": Case(
        vision("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=48, depth=2),
        IMAGES,
        [
            ({"act_layer": "gelu_tanh"}, "act"),
            ({"act_layer": "quick_gelu"}, "act"),
            (setting("norm", eps=1e-5), "norm"),
            (setting("0.attn$", scale=0.255), "0.attn"),
        ],
    ),
    "convnext": Case(
        vision("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
        IMAGES,
        [
            ({"act_layer": "gelu_tanh"}, "act"),
            (setting("blocks.0.norm", eps=1e-5), "norm"),
            (cleared("stages.1.blocks.0.conv_dw.bias"), "conv_dw"),
        ],
    ),
    "resnet": Case(
        vision("resnet10t", channels=(16, 16, 32, 32)),
        IMAGES,
        [(setting("bn2", eps=1e-3), "bn2"), ({"act_layer": "leaky_relu"}, r"act|conv1\.\d")],
    ),
}


def reference_of(case: Case) -> nn.Module:
    """Builds the reference with weights of a trained model's size, since initial ones hide much."""
    torch.manual_seed(0)
    model = case.build(False).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.data += torch.randn_like(weight) / 20
    return model


def port_of(case: Case, reference: nn.Module, change: Change) -> nn.Module:
    port = case.build(True, **change if isinstance(change, dict) else {}).eval()
    port.load_state_dict(reference.state_dict())
    if callable(change):
        change(port)
    return port.bfloat16()


def counts(case: Case, reference: nn.Module, expected: nn.Module | Path) -> Counter[str]:
    """Compares the right port and each wrong one, and counts the verdicts for the table."""
    found = Counter[str]()
    for change, pattern in [({}, ""), *case.bugs]:
        port = port_of(case, reference, change)
        result = torchclose.compare_modules(port, expected, kwargs=case.inputs)
        is_placed = not result and all(re.search(pattern, x.name) for x in result.wrong)
        if pattern:
            found.update(bugs=1, failed=not result, placed=is_placed)
        else:
            found.update(right=1, passed=bool(result))
        if not (is_placed if pattern else result):
            print(f"{type(port).__name__}, {pattern or 'right'}:\n{result}", file=sys.stderr)
    return found


if __name__ == "__main__":
    totals = {"live": Counter[str](), "recorded": Counter[str]()}
    for name in sys.argv[1:] or CASES:
        reference = reference_of(case := CASES[name])
        with tempfile.TemporaryDirectory() as folder:
            torchclose.record(reference, path := Path(folder, "run"), kwargs=case.inputs)
            for kind, expected in ("live", reference), ("recorded", path):
                totals[kind].update(counts(case, reference, expected))
    print("| reference | right ports that pass | bugs that fail | bugs placed |")
    print("| --- " * 4 + "|")
    for kind, x in totals.items():
        shares = ("passed", "right"), ("failed", "bugs"), ("placed", "bugs")
        print(f"| {kind} | {' | '.join(f'{x[a]} of {x[b]}' for a, b in shares)} |")
