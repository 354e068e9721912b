"""What the words of a key say about its tensor."""

import re

from ...._weights.keys import Key

_WORD = re.compile(r"[^._/-]+")
_SYNONYMS = {
    **dict.fromkeys(("wq", "query"), "q"),
    **dict.fromkeys(("wk", "key"), "k"),
    **dict.fromkeys(("wv", "value"), "v"),
    **dict.fromkeys(("gamma", "kernel", "scale"), "weight"),
    **dict.fromkeys(("embd", "embedding", "embeddings", "wte"), "embed"),
    "beta": "bias",
}


def _plain(word: str) -> str:
    return _SYNONYMS.get(word.lower(), word.lower())


def words_of(key: Key) -> list[str]:
    """`h.3.attn.wq.kernel` gives h, attn, q and weight."""
    return [_plain(word) for word in _WORD.findall(key.family.name) if word != "*"]


def letters_of_qkv(key: Key) -> list[str]:
    """`wqkv` gives q, k and v. Some models have that name for another order."""
    return list("qkv") if "qkv" in key.name.lower() else []


def role_in(key: Key) -> tuple[Key, str] | None:
    """`h.3.attn.wq.bias` gives `h.3.attn.` and q. None unless it names just one of q, k and v."""
    found = [x for x in _WORD.finditer(key.name) if _plain(x[0]) in ("q", "k", "v")]
    if len(found) != 1:
        return None
    return key._replace(name=key.name[: found[0].start()]), _plain(found[0][0])
