"""Tiny random models, with the structure that transformers gives Llama, GPT-2 and ResNet."""

import torch
from torch import nn
from torch.nn import functional

from support.models import Apply, Cache, Output, chain


def _heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def _attend(q, k, v):
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def _linear(inputs, outputs):
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=inputs**-0.5)
    return linear


def _rms_norm(is_trained):
    def forward(m, x):
        return m.weight * x * (x.square().mean(-1, keepdim=True) + m.variance_epsilon).rsqrt()

    weight = nn.Parameter(torch.ones(32) + is_trained * torch.randn(32) / 4)
    return Apply(forward, weight=weight, variance_epsilon=1e-5)


def _llama_attention(m, hidden_states, position_embeddings, cache):
    cos, sin = position_embeddings
    q, k, v = (_heads(f(hidden_states), 8) for f in (m.q_proj, m.k_proj, m.v_proj))
    q, k = (x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin for x in (q, k))
    return m.o_proj(_attend(q, *cache.update(m.index, k, v))), None


def _llama_layer(index, is_trained):
    def forward(m, x, **kwargs):
        x = x + m.self_attn(hidden_states=m.input_layernorm(x), **kwargs)[0]
        return x + m.mlp(m.post_attention_layernorm(x))

    widths = {"q_proj": 32, "k_proj": 16, "v_proj": 16, "o_proj": 32}
    projections = {name: _linear(32, width) for name, width in widths.items()}
    return Apply(
        forward,
        self_attn=Apply(_llama_attention, **projections, head_dim=8, index=index),
        mlp=Apply(
            lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)),
            gate_proj=_linear(32, 48),
            up_proj=_linear(32, 48),
            down_proj=_linear(48, 32),
            act_fn=nn.SiLU(),
        ),
        input_layernorm=_rms_norm(is_trained),
        post_attention_layernorm=_rms_norm(is_trained),
    )


def llama(depth=2, is_trained=True):
    """Its RoPE has the base 10,000. The norms of one that is not trained are all ones."""

    def rotary(m, x, positions):
        angles = (positions[..., None] * m.inv_freq.float()).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def backbone(m, tokens):
        x, cache = m.embed_tokens(tokens), Cache()
        angles = m.rotary_emb(x, torch.arange(tokens.shape[1], device=x.device)[None])
        for layer in m.layers:
            x = layer(x, position_embeddings=angles, cache=cache)
        return Output(last_hidden_state=m.norm(x), cache=cache)

    def forward(m, tokens):
        output = m.model(tokens)
        return Output(logits=m.lm_head(output.last_hidden_state), cache=output.cache)

    model = Apply(
        backbone,
        embed_tokens=nn.Embedding(50, 32),
        layers=nn.ModuleList(_llama_layer(index, is_trained) for index in range(depth)),
        norm=_rms_norm(is_trained),
        rotary_emb=Apply(rotary),
    )
    model.rotary_emb.register_buffer("inv_freq", 1 / 1e4 ** (torch.arange(4) / 4))
    model.embed_tokens.weight.data /= 4
    head = _linear(32, 50)
    head.weight = model.embed_tokens.weight
    return Apply(forward, model=model, lm_head=head)


def _conv1d(inputs, outputs):
    weight, bias = torch.randn(inputs, outputs) / inputs**0.5, torch.randn(outputs) / 2
    return Apply(
        lambda m, x: x @ m.weight + m.bias, weight=nn.Parameter(weight), bias=nn.Parameter(bias)
    )


def gpt2(depth=2):
    def attention(m, x):
        return m.drop(m.c_proj(_attend(*(_heads(y, 8) for y in m.c_attn(x).chunk(3, -1))))), None

    def block(m, x):
        x = x + m.attn(m.ln_1(x))[0]
        return (x + m.mlp(m.ln_2(x)),)

    def body(m, tokens):
        x = m.wte(tokens) + m.wpe(torch.arange(tokens.shape[1])[None])
        for layer in m.h:
            (x,) = layer(x)
        return m.ln_f(x)

    layers = nn.ModuleList(
        Apply(
            block,
            ln_1=nn.LayerNorm(32),
            attn=Apply(
                attention,
                c_attn=_conv1d(32, 96),
                c_proj=_conv1d(32, 32),
                drop=nn.Dropout(),
                num_heads=4,
            ),
            ln_2=nn.LayerNorm(32),
            mlp=chain(c_fc=_conv1d(32, 64), act=nn.GELU("tanh"), c_proj=_conv1d(64, 32)),
        )
        for _ in range(depth)
    )
    words, places = nn.Embedding(50, 32), nn.Embedding(20, 32)
    transformer = Apply(body, wte=words, wpe=places, h=layers, ln_f=nn.LayerNorm(32))
    return chain(transformer=transformer, lm_head=_linear(32, 50)).eval()


def conv_layer(inputs, outputs, size, **more):
    norm = nn.BatchNorm2d(outputs)
    for values in norm.weight, norm.running_var:
        values.data.uniform_(0.3, 3)
    for values in norm.bias, norm.running_mean:
        values.data.normal_(std=0.5)
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
    return chain(convolution=convolution, normalization=norm, **more).eval()


def resnet():
    def block(inputs):
        return Apply(
            lambda m, x: m.activation(m.layer(x) + m.shortcut(x)),
            shortcut=nn.Identity() if inputs == 16 else conv_layer(inputs, 16, 1),
            layer=nn.Sequential(
                conv_layer(inputs, 16, 1, activation=nn.ReLU()), conv_layer(16, 16, 3)
            ),
            activation=nn.ReLU(),
        )

    stem = conv_layer(3, 8, 3, activation=nn.ReLU())
    stages = nn.Sequential(chain(layers=nn.Sequential(block(8), block(16))))
    body = chain(
        embedder=chain(embedder=stem, pooler=nn.MaxPool2d(3, 2, 1)),
        encoder=chain(stages=stages),
        pooler=nn.AdaptiveAvgPool2d(1),
    )
    return chain(resnet=body, classifier=nn.Sequential(nn.Flatten(), nn.Linear(16, 10))).eval()


def with_other_names(model):
    """Its code still finds each module, under an attribute that torch does not see."""
    for module in list(model.modules()):
        if not isinstance(module, nn.ModuleList):
            children = dict(module._modules)
            module._modules.clear()
            module._modules.update({f"my_{name}": child for name, child in children.items()})
            vars(module).update(children)
    return model
