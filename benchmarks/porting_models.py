"""Ports of three models of transformers, each built from its reference. They need only torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _parameter(*tensors: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.cat([x.detach() for x in tensors]))


class ParallelLinear(nn.Module):
    """As in vLLM, it fuses several projections, and returns a bias for the caller to add."""

    def __init__(self, *linears: Any) -> None:
        super().__init__()
        self.weight = _parameter(*(x.weight for x in linears))

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return functional.linear(x, self.weight), None


class AddNorm(nn.Module):
    """Adds the residual, normalizes the sum, and returns both."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.eps = _parameter(norm.weight), norm.variance_epsilon

    def normalized(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype) * self.weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.normalized(x)
        total = x + residual
        return self.normalized(total), total


class Rotary(nn.Module):
    def __init__(self, size: int, base: float) -> None:
        super().__init__()
        self.size, self.base, self.is_neox_style = size, base, True

    def forward(self, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        steps = torch.arange(0, self.size, 2, device=q.device) / self.size
        angles = positions[:, None, None] * (1 / self.base**steps)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)

        def turned(x: Tensor) -> Tensor:
            x = x.unflatten(-1, (-1, self.size))
            a, b = x.chunk(2, -1) if self.is_neox_style else (x[..., ::2], x[..., 1::2])
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)

        return turned(q), turned(k)


class CachedAttention(nn.Module):
    """Writes to its layer's part of the cache, and attends to that."""

    def __init__(self, index: int, size: int) -> None:
        super().__init__()
        self.index, self.size, self.scale = index, size, size**-0.5
        self.is_causal, self.tiles_heads = True, False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, caches: list[Tensor]) -> Tensor:
        cache = caches[self.index]  # (2, batch, tokens, features)
        cache.copy_(torch.stack([k, v]).view(cache.shape))
        q = q.view(*cache.shape[1:3], -1, self.size).transpose(1, 2)
        cache = cache.unflatten(-1, (-1, self.size)).transpose(2, 3)
        groups = q.shape[1] // cache.shape[2]
        tiled = cache.repeat(1, 1, groups, 1, 1)
        k, v = tiled if self.tiles_heads else cache.repeat_interleave(groups, 2)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=self.is_causal, scale=self.scale
        )
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


class LlamaAttention(nn.Module):
    def __init__(self, source: Any, index: int, base: float) -> None:
        super().__init__()
        parts = source.q_proj, source.k_proj, source.v_proj
        self.sizes = [x.out_features for x in parts]
        self.qkv_proj, self.o_proj = ParallelLinear(*parts), ParallelLinear(source.o_proj)
        self.rotary_emb = Rotary(source.head_dim, base)
        self.attn = CachedAttention(index, source.head_dim)

    def forward(self, positions: Tensor, x: Tensor, caches: list[Tensor]) -> Any:
        q, k, v = self.qkv_proj(x)[0].split(self.sizes, -1)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v, caches))[0]


class SiluAndMul(nn.Module):
    activation = staticmethod(functional.silu)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return self.activation(gate) * up


class LlamaMLP(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.gate_up_proj = ParallelLinear(source.gate_proj, source.up_proj)
        self.act_fn, self.down_proj = SiluAndMul(), ParallelLinear(source.down_proj)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class LlamaLayer(nn.Module):
    branch = 1.0

    def __init__(self, source: Any, index: int, base: float) -> None:
        super().__init__()
        self.input_layernorm = AddNorm(source.input_layernorm)
        self.self_attn = LlamaAttention(source.self_attn, index, base)
        self.post_attention_layernorm = AddNorm(source.post_attention_layernorm)
        self.mlp = LlamaMLP(source.mlp)

    def forward(
        self, positions: Tensor, x: Tensor, residual: Tensor | None, caches: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x, caches), residual)
        return self.branch * self.mlp(x), residual


class LlamaModel(nn.Module):
    def __init__(self, source: Any, base: float) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(_parameter(source.embed_tokens.weight))
        self.layers = nn.ModuleList(LlamaLayer(x, at, base) for at, x in enumerate(source.layers))
        self.norm = AddNorm(source.norm)

    def forward(self, tokens: Tensor, positions: Tensor, caches: list[Tensor]) -> Any:
        x, residual = self.embed_tokens(tokens), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual, caches)
        return self.norm(x, residual)[0]


class Llama(nn.Module):
    """In vLLM's style: flat tokens, fused projections, a residual pair, and a cache for all."""

    def __init__(self, source: Any, base: float) -> None:
        super().__init__()
        self.model, self.lm_head = LlamaModel(source.model, base), ParallelLinear(source.lm_head)
        self.features = source.model.layers[0].self_attn.k_proj.out_features

    def forward(self, tokens: Tensor) -> Any:
        weight = self.lm_head.weight
        caches = [weight.new_zeros(2, *tokens.shape, self.features) for _ in self.model.layers]
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens))
        x = self.model(tokens.flatten(), positions, caches)
        return self.lm_head(x)[0].view(*tokens.shape, -1)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(*weight.shape[::-1], bias is not None, device="meta")
    linear.weight = _parameter(weight.contiguous())
    linear.bias = None if bias is None else _parameter(bias)
    return linear


def _layer_norm(source: Any) -> nn.LayerNorm:
    norm = nn.LayerNorm(source.normalized_shape, source.eps)
    norm.load_state_dict(source.state_dict())
    return norm


class SplitAttention(nn.Module):
    scale = None

    def __init__(self, source: Any) -> None:
        super().__init__()
        parts = zip(source.c_attn.weight.T.chunk(3), source.c_attn.bias.chunk(3), strict=True)
        self.query, self.key, self.value = (_linear(*part) for part in parts)
        self.out, self.heads = _linear(source.c_proj.weight.T, source.c_proj.bias), source.num_heads

    def forward(self, x: Tensor) -> Any:
        k, q, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.key, self.query, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class GPTBlock(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.norm1, self.attention = _layer_norm(source.ln_1), SplitAttention(source.attn)
        up, down = (_linear(x.weight.T, x.bias) for x in (source.mlp.c_fc, source.mlp.c_proj))
        self.norm2, self.feed = _layer_norm(source.ln_2), nn.Sequential(up, nn.GELU("tanh"), down)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.feed(self.norm2(x))


class GPT(nn.Module):
    """GPT-2 with no name in common, nn.Linear for its transposed layers, and QKV apart."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        body = source.transformer
        self.words, self.places = (
            nn.Embedding.from_pretrained(_parameter(x.weight), freeze=False)
            for x in (body.wte, body.wpe)
        )
        self.blocks = nn.Sequential(*map(GPTBlock, body.h))
        self.norm, self.head = _layer_norm(body.ln_f), _linear(source.lm_head.weight, None)

    def forward(self, tokens: Tensor) -> Any:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def folded(layer: Any) -> nn.Conv2d:
    """From a module with a `convolution` and a `normalization`."""
    old, norm = layer.convolution, layer.normalization
    new = nn.Conv2d(old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    new.weight = _parameter(old.weight * gain[:, None, None, None])
    new.bias = _parameter(norm.bias - norm.running_mean * gain)
    return new


class FoldedBlock(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        steps = [step for layer in source.layer for step in (folded(layer), nn.ReLU(inplace=True))]
        self.body, self.relu = nn.Sequential(*steps[:-1]), nn.ReLU(inplace=True)
        is_plain = isinstance(source.shortcut, nn.Identity)
        self.skip = nn.Identity() if is_plain else folded(source.shortcut)

    def forward(self, x: Tensor) -> Any:
        return self.relu(self.body(x) + self.skip(x))


class ResNet(nn.Module):
    """With no name in common, and each batch norm folded into its convolution."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        body, head = source.resnet, source.classifier[1]
        self.stem = nn.Sequential(folded(body.embedder.embedder), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        layers = (layer for stage in body.encoder.stages for layer in stage.layers)
        self.blocks = nn.Sequential(*map(FoldedBlock, layers))
        self.fc = _linear(head.weight, head.bias)

    def forward(self, images: Tensor) -> Any:
        return self.fc(self.blocks(self.stem(images)).mean((2, 3)))
