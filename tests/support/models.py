"""Small models for the tests of compare_modules."""

import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """A module whose forward is `function(self, *args)`, with `members` as its attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def pure(function):
    return Apply(lambda _, *args: function(*args))


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def mlp():
    return chain(up=nn.Linear(16, 32), act=nn.SiLU(), down=nn.Linear(32, 16))


def twin(model, dtype=None, **replacements):
    """A copy with other modules or attributes. In their names, `__` stands for a dot."""
    port = copy.deepcopy(model)
    for name, value in replacements.items():
        parent, _, attribute = name.replace("__", ".").rpartition(".")
        setattr(port.get_submodule(parent), attribute, value)
    return port.to(dtype)


def scaled(model, *names, by=2):
    port = copy.deepcopy(model)
    for name in names:
        port.get_submodule(name).weight.data *= by
    return port


def blamed(result):
    return [layer.name for layer in result.wrong]


class Cache:
    """As in transformers: an object that every attention appends to."""

    def __init__(self):
        self.keys, self.values = {}, {}

    def update(self, index, key, value):
        for kept, new in (self.keys, key), (self.values, value):
            kept[index] = torch.cat([kept.get(index, new[..., :0, :]), new], -2)
        return self.keys[index], self.values[index]


class Output(OrderedDict):
    """As in transformers: a dict whose items are attributes too, and that cannot be updated."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)

    def update(self, *_):
        raise TypeError("an output cannot be updated")


class Attention(nn.Module):
    scale, key_gain, is_eager = 0.25, 1, False

    def __init__(self, index):
        super().__init__()
        self.index = index
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, bias=False) for _ in range(4))

    def forward(self, x, cache):
        q, k, v = (f(x).unflatten(-1, (2, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v = cache.update(self.index, k * self.key_gain, v)
        if self.is_eager:
            weights = (q @ k.mT * self.scale).softmax(-1)
            mixed = weights @ v
        else:
            weights = None
            mixed = functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2)), weights


class Block(nn.Module):
    skip = branch = 1

    def __init__(self, index):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.RMSNorm(32), Attention(index), nn.RMSNorm(32)
        self.mlp = chain(up=nn.Linear(32, 64), act=nn.SiLU(), down=nn.Linear(64, 32))

    def forward(self, x, cache):
        x = self.skip * x + self.attn(self.norm1(x), cache=cache)[0]
        return x + self.branch * self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.blocks = nn.ModuleList(map(Block, range(depth)))
        for weight in self.blocks.parameters():
            if weight.dim() == 2:
                weight.data *= 2
        self.head = nn.Linear(32, 50)

    def forward(self, tokens, cache=None):
        cache, x = cache or Cache(), self.embed(tokens)
        for block in self.blocks:
            x = block(x, cache)
        return Output(logits=self.head(x).float(), cache=cache)
