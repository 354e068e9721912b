"""The bugs that are planted in the ports of porting_models.py."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Bug(NamedTuple):
    """A change of one attribute of one module, which `planted` makes and then undoes."""

    what: str
    module: str
    attribute: str
    change: Callable[[Any], Any]  # the attribute's new value, from the module
    shows_at: str | None = None  # the layer to blame, if the module has no counterpart

    @property
    def layer(self) -> str:
        return self.module if self.shows_at is None else self.shows_at

    @contextmanager
    def planted(self, port: nn.Module) -> Iterator[None]:
        module = port.get_submodule(self.module)
        old = getattr(module, self.attribute)
        with torch.no_grad():
            new = self.change(module)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new.contiguous())
        setattr(module, self.attribute, new)
        try:
            yield
        finally:
            setattr(module, self.attribute, old)


def llama_bugs(port: Any) -> list[Bug]:
    """Spread over the layers, whatever their number."""
    attention = port.model.layers[0].self_attn
    size, (queries, keys, _) = attention.rotary_emb.size, attention.sizes

    def at(tenths: int, name: str = "") -> str:
        return f"model.layers.{tenths * len(port.model.layers) // 10}.{name}".rstrip(".")

    def in_attention(what: str, tenths: int, name: str, attribute: str, value: Any) -> Bug:
        layer = at(tenths, "self_attn")
        return Bug(what, f"{layer}.{name}", attribute, lambda _: value, layer)

    def interleaved(linear: Any) -> Tensor:
        heads = linear.weight[:queries].unflatten(0, (-1, 2, size // 2))
        return torch.cat([heads.transpose(1, 2).flatten(0, 2), linear.weight[queries:]])

    def values_first(linear: Any) -> Tensor:
        return torch.cat([linear.weight[:queries], linear.weight[queries:].roll(keys, 0)])

    def up_first(linear: Any) -> Tensor:
        return linear.weight.roll(len(linear.weight) // 2, 0)

    def stale(norm: Any) -> Callable[..., Any]:
        return lambda x, residual: (norm.normalized(x + residual), residual)

    return [
        Bug("scaled embedding", "model.embed_tokens", "weight", lambda m: m.weight * 24),
        Bug("a norm's epsilon", at(0, "input_layernorm"), "eps", lambda _: 0.1),
        Bug("interleaved heads", at(1, "self_attn.qkv_proj"), "weight", interleaved),
        in_attention("RoPE's base", 1, "rotary_emb", "base", 100.0),
        Bug("GELU for SiLU", at(2, "mlp.act_fn"), "activation", lambda _: functional.gelu),
        in_attention("no scale", 2, "attn", "scale", 1.0),
        Bug("1 + weight", at(3, "post_attention_layernorm"), "weight", lambda m: 1 + m.weight),
        Bug("V before K", at(4, "self_attn.qkv_proj"), "weight", values_first),
        Bug("transposed", at(4, "self_attn.o_proj"), "weight", lambda m: m.weight.T),
        in_attention("RoPE in GPT-J's style", 5, "rotary_emb", "is_neox_style", False),
        Bug("half a branch", at(5), "branch", lambda _: 0.5),
        in_attention("no causal mask", 6, "attn", "is_causal", False),
        Bug("residual not added", at(7, "post_attention_layernorm"), "forward", stale),
        Bug("up before gate", at(8, "mlp.gate_up_proj"), "weight", up_first),
        in_attention("tiled KV heads", 9, "attn", "tiles_heads", True),
    ]


def gpt_bugs(port: Any) -> list[Bug]:
    first, last = "blocks.0.", f"blocks.{len(port.blocks) - 1}."
    return [
        Bug("positions off by one", "places", "weight", lambda m: m.weight.roll(1, 0)),
        Bug("transposed", first + "attention.key", "weight", lambda m: m.weight.T),
        Bug("no bias", first + "attention.value", "bias", lambda m: 0 * m.bias),
        Bug("ReLU for GELU", first + "feed.1", "forward", lambda _: functional.relu),
        Bug("1 + weight", last + "norm1", "weight", lambda m: 1 + m.weight),
        Bug("no scale", last + "attention", "scale", lambda _: 1.0, last + "attention.out"),
    ]


def resnet_bugs(port: Any) -> list[Bug]:
    first, last = "blocks.0.", f"blocks.{len(port.blocks) - 1}."
    return [
        Bug("BGR for RGB", "stem.0", "weight", lambda m: m.weight.flip(1)),
        Bug("average for maximum", "stem.2", "forward", lambda _: nn.AvgPool2d(3, 2, 1).forward),
        Bug("bias not folded", first + "skip", "bias", lambda m: 0 * m.bias),
        Bug("flipped kernel", first + "body.2", "weight", lambda m: m.weight.flip(2, 3)),
        Bug("leaky ReLU", last + "body.1", "forward", lambda _: nn.LeakyReLU(0.2).forward),
        Bug("classes off by one", "fc", "weight", lambda m: m.weight.roll(1, 0)),
    ]
