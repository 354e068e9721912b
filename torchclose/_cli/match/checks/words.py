"""What the words of a key say about its tensor."""

import re

from ...._weights.keys import INDEX, Key

_WORD = re.compile(r"[^._/-]+")
_SYNONYMS = {
    **dict.fromkeys(("wq", "query"), "q"),
    **dict.fromkeys(("wk", "key"), "k"),
    **dict.fromkeys(("wv", "value"), "v"),
    **dict.fromkeys(("gamma", "kernel", "scale"), "weight"),
    **dict.fromkeys(("embd", "embedding", "embeddings", "wte"), "embed"),
    **dict.fromkeys(("mlp", "feedforward"), "ffn"),
    "attention": "attn",
    "beta": "bias",
    "variance": "var",
    "w1": "gate",
    "w3": "up",
}
# Names that the common libraries give to one module, though they share no word.
_MODULES = {
    **dict.fromkeys(("input_layernorm", "attention_norm", "attn_norm", "ln_1", "ln1"), "norm1"),
    **dict.fromkeys(("post_attention_layernorm", "ffn_norm", "ln_2", "ln2"), "norm2"),
    **dict.fromkeys(("lm_head", "embed_out"), "head"),
    "feed_forward": "ffn",
}
_PIECES = {
    **dict.fromkeys(("qkv", "wqkv", "c_attn", "w_pack", "in_proj"), "q_k_v"),
    **dict.fromkeys(("kv", "wkv"), "k_v"),
    "w13": "gate_up",
}
_FUSED = re.compile(rf"(?<![^._/-])({'|'.join(_PIECES)})(?![^._/-])")


def _plain(word: str) -> str:
    return _SYNONYMS.get(word.lower(), word.lower())


def words_of(key: Key) -> list[str]:
    """`h.3.attn.wq.kernel` gives h, attn, q and weight."""
    modules = re.split("[./]", re.sub(r"^output\b", "head", key.name))
    name = INDEX.sub("", ".".join(_MODULES.get(module, module) for module in modules))
    return [_plain(word) for word in _WORD.findall(name)]


def words_of_fused(key: Key) -> list[str]:
    """`wqkv` gives q, k and v."""
    return words_of(key._replace(name=_FUSED.sub(lambda x: _PIECES[x[0]], key.name.lower())))


def role_in(key: Key) -> tuple[Key, str] | None:
    """`h.3.attn.wq.bias` gives `h.3.attn.` and q. None unless it names just one of q, k and v."""
    found = [x for x in _WORD.finditer(key.name) if _plain(x[0]) in ("q", "k", "v")]
    if len(found) != 1:
        return None
    return key._replace(name=key.name[: found[0].start()]), _plain(found[0][0])
