"""--by-content on conversions of a small Llama: the right ones, and each with one mistake."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import diff_fixture, save_gguf  # noqa: F401

HEAD = 16
ROWS = {"q": 64, "k": 32, "v": 32, "o": 64}
META = {
    "model.layers": "layers",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in ROWS},
    **{"mlp.gate_proj": "ffn.w1", "mlp.down_proj": "ffn.w2", "mlp.up_proj": "ffn.w3"},
    **{"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"},
    **{"model.embed_tokens": "tok_embeddings", "model.norm": "norm", "self_attn": "attention"},
}


def llama(layers=3, extras=False):
    shapes = {f"self_attn.{name}_proj.weight": (rows, 64) for name, rows in ROWS.items()}
    shapes |= {f"mlp.{name}_proj.weight": (96, 64) for name in ("gate", "up")}
    shapes |= {"mlp.down_proj.weight": (64, 96)}
    shapes |= {f"{name}_layernorm.weight": (64,) for name in ("input", "post_attention")}
    if extras:
        shapes |= {f"self_attn.{name}_proj.bias": (ROWS[name],) for name in "qkv"}
        shapes |= {f"self_attn.{name}_norm.weight": (HEAD,) for name in "qk"}
    shapes = {f"model.layers.{at}.{key}": x for at in range(layers) for key, x in shapes.items()}
    shapes |= {"model.embed_tokens.weight": (50, 64)}
    shapes |= {"model.norm.weight": (64,), "model.norm.bias": (64,)}
    generator = torch.Generator().manual_seed(0)
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def interleaved(weight, head=HEAD):
    starts, half = range(0, len(weight), head), head // 2
    return weight[
        [start + row + side for start in starts for row in range(half) for side in (0, half)]
    ]


def changed(tensors, change, *words):
    return {k: change(x) if any(w in k for w in words) else x for k, x in tensors.items()}


def permuted(tensors):
    return changed(tensors, interleaved, ".q_", ".k_")


def transposed(tensors):
    return changed(tensors, torch.t, "_proj")


def renamed(tensors, names=META):
    for old, new in names.items():
        tensors = {key.replace(old, new): value for key, value in tensors.items()}
    return tensors


def fused(tensors, dim=0):
    tensors = renamed(tensors)
    for key in [key for key in tensors if ".wq." in key]:
        pieces = [tensors.pop(key.replace("wq", f"w{name}")) for name in "qkv"]
        tensors[key.replace("wq", "wqkv")] = torch.cat(pieces, min(dim, pieces[0].dim() - 1))
    return tensors


def exchanged(tensors, x, y):
    names = {key: key.replace(x, y) for key in tensors if x in key}
    names |= {new: old for old, new in names.items()}
    return {names.get(key, key): value for key, value in tensors.items()}


@pytest.fixture(params=[1, -1], ids=["AB", "BA"])
def check(diff, request):
    def run(converted, original, *flags):
        a = {key: value.bfloat16().contiguous() for key, value in converted.items()}
        return diff(*(a, original)[:: request.param], "--by-content", *flags)[:2]

    return run


RIGHT = {
    "permuted": (permuted, "permuted"),
    "permuted and renamed": (lambda x: renamed(permuted(x)), "permuted"),
    "permuted and fused": (lambda x: fused(permuted(x)), "permuted"),
    "transposed": (transposed, "transposed"),
    "transposed and renamed": (lambda x: renamed(transposed(x)), "transposed"),
    "transposed and fused": (lambda x: fused(transposed(x), 1), "transposed"),
    "both": (lambda x: renamed(transposed(permuted(x))), "permuted"),
    "both, and fused": (lambda x: fused(transposed(permuted(x)), 1), "permuted"),
}


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("case", RIGHT)
def test_a_right_conversion_passes_and_says_what_it_did(check, case, layers):
    convert, word = RIGHT[case]
    original = llama(layers, extras=True)
    status, out = check(convert(original), original)
    assert status == 0 and f"\n{word}: A's " in out, out
    damaged = changed(
        original, lambda x: x.index_fill(1, torch.tensor(5), 0), "0.self_attn.k_proj.w"
    )
    assert check(convert(damaged), original)[0] == 1


def test_without_the_flag_another_layout_is_a_difference(diff):
    assert diff(permuted(llama()), llama())[0] == 1


WRONG = {
    "one layer is not permuted": lambda x: changed(
        x, interleaved, *(f"{layer}.self_attn.{name}_" for layer in (0, 2) for name in "qk")
    ),
    "one layer is permuted": lambda x: changed(x, interleaved, "1.self_attn.q_", "1.self_attn.k_"),
    "no key is permuted": lambda x: changed(x, interleaved, ".q_"),
    "no bias is permuted": lambda x: changed(x, interleaved, "q_proj.w", "k_proj.w", "_norm"),
    "no norm is permuted": lambda x: changed(x, interleaved, "q_proj", "k_proj"),
    "the values are permuted": lambda x: changed(permuted(x), interleaved, ".v_"),
    "the outputs are permuted": lambda x: changed(permuted(x), interleaved, ".o_"),
    "keys have the number of query heads": lambda x: changed(
        changed(x, interleaved, ".q_"), lambda k: interleaved(k, 8), ".k_"
    ),
    "columns are permuted": lambda x: changed(
        x, lambda w: interleaved(w.T).T, "q_proj.w", "k_proj.w"
    ),
    "one square is transposed": lambda x: changed(x, torch.t, "1.self_attn.o_"),
    "one square is not transposed": lambda x: changed(
        x, torch.t, "0.self_attn.o_", "2.self_attn.o_"
    ),
    "one matrix is transposed": lambda x: changed(x, torch.t, "1.mlp.up"),
    "gate and up in one layer": lambda x: exchanged(x, "1.mlp.gate", "1.mlp.up"),
    "gate and up in two layers": lambda x: exchanged(
        exchanged(x, "0.mlp.gate", "0.mlp.up"), "2.mlp.gate", "2.mlp.up"
    ),
    "gate and down in one layer": lambda x: exchanged(x, "1.mlp.gate", "1.mlp.down"),
    "gate and up across layers": lambda x: exchanged(x, "1.mlp.gate", "2.mlp.up"),
    "query and output in one layer": lambda x: exchanged(
        x, "1.self_attn.q_proj.w", "1.self_attn.o_proj.w"
    ),
    "two norms in one layer": lambda x: exchanged(x, "2.input", "2.post_attention"),
    "a weight and its bias": lambda x: exchanged(x, "model.norm.weight", "model.norm.bias"),
}


@pytest.mark.parametrize("naming", [dict, renamed, fused], ids=lambda x: x.__name__)
@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_conversion_does_not_pass(check, case, naming):
    assert check(naming(WRONG[case](llama(extras=True))), llama(extras=True))[0] == 1


def test_an_exchange_in_a_model_of_two_layers(check):
    for layer in range(2):
        wrong = exchanged(llama(2), f"{layer}.mlp.gate", f"{layer}.mlp.up")
        assert check(renamed(wrong), llama(2))[0] == 1


def test_an_exchange_in_every_layer_that_the_words_show(check):
    names = {"model.layers": "blk", "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up"}
    assert check(renamed(llama(), names), llama())[0] == 0
    assert check(renamed(exchanged(llama(), "gate", "up"), names), llama())[0] == 1


@pytest.mark.parametrize(
    "pair",
    [
        ("k_proj", "v_proj"),
        ("gate", "up"),
        ("input_layernorm", "post_attention_layernorm"),
        ("lm_head", "model.embed_tokens"),
        ("model.norm.weight", "model.layers.1.input_layernorm.weight"),
    ],
    ids=lambda pair: pair[0],
)
def test_an_exchange_that_the_usual_names_show(check, pair):
    original = {**llama(), "lm_head.weight": llama()["model.embed_tokens.weight"].flip(0)}
    ports = (
        renamed(permuted(x), META | {"lm_head": "output"})
        for x in (original, exchanged(original, *pair))
    )
    assert [check(x, original)[0] for x in ports] == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        {"up_proj": "w1", "gate_proj": "w2", "down_proj": "c_proj"},
        {"gate_proj": "w1", "up_proj": "w2", "down_proj": "w3"},
        {"input_layernorm": "ffn_norm", "post_attention_layernorm": "post_ffw_norm"},
    ],
    ids=str,
)
def test_the_usual_names_may_have_other_meanings(check, names):
    assert check(renamed(llama(), names), llama())[0] == 0


@pytest.mark.parametrize("names", [{}, {"weight": "g", "bias": "b"}], ids=["words", "pattern"])
def test_an_exchange_of_the_final_weight_and_bias(check, names):
    original = llama(extras=True)
    if not names:  # as just initialized
        original |= {"model.norm.weight": torch.ones(64), "model.norm.bias": torch.zeros(64)}
    wrong = exchanged(original, "model.norm.weight", "model.norm.bias")
    assert [check(renamed(x, META | names), original)[0] for x in (original, wrong)] == [0, 1]


@pytest.mark.parametrize(("order", "status"), [(("gate", "up"), 0), (("up", "gate"), 1)])
def test_the_name_of_a_fused_weight_tells_its_order(check, order, status):
    a = llama()
    for mlp in (f"model.layers.{layer}.mlp" for layer in range(3)):
        pieces = [a.pop(f"{mlp}.{name}_proj.weight") for name in order]
        a[f"{mlp}.gate_up_proj.weight"] = torch.cat(pieces)
    assert check(a, llama())[0] == status


@pytest.mark.parametrize("name", ["wqkv", "qkv_proj", "c_attn", "W_pack"])
def test_queries_keys_and_values_are_fused_in_that_order(check, name):
    ports = (fused(permuted(x)) for x in (llama(), exchanged(llama(), "k_proj", "v_proj")))
    assert [check(renamed(x, {"wqkv": name}), llama())[0] for x in ports] == [0, 1]


def test_an_embedding_in_the_place_of_the_head(check):
    original = {**llama(), "lm_head.weight": llama()["model.embed_tokens.weight"].flip(0)}
    wrong, names = exchanged(original, "lm_head", "model.embed_tokens"), META | {"lm_head": "head"}
    assert [check(renamed(permuted(x), names), original)[0] for x in (original, wrong)] == [0, 1]


def test_permuted_gains_that_are_all_near_one(check):
    original = changed(llama(extras=True), lambda x: 1 + x / 100, "norm.weight")
    assert check(renamed(permuted(original)), original)[0] == 0


def test_one_family_may_pair_with_several(check):
    generator, a, b = torch.Generator().manual_seed(0), {}, {}
    for stage in range(3):
        for at, (name, shape) in enumerate({"conv": (8, 4, 1, 1), "norm": (8,)}.items()):
            weight = b[f"stages.{stage}.shortcut.{name}.weight"] = torch.randn(
                shape, generator=generator
            )
            a[f"layer{stage + 1}.downsample.{at}.weight"] = weight
    status, out = check(a, b)
    assert status == 0, out


@pytest.mark.parametrize("layers", [2, 12])
def test_a_mistake_in_every_layer_is_in_plain_sight(diff, layers):
    a = renamed(exchanged(llama(layers), "gate", "up"))
    lines = diff(a, llama(layers), "--by-content")[1].splitlines()
    line = f"renamed: A's layers.*.ffn.w1.weight is B's model.layers.*.mlp.up_proj.weight ({layers}"
    assert f"{line} times)" in lines and sum(x.startswith("renamed") for x in lines) == 12


ROWS_IN_METAS_FILE = {
    "right": (interleaved, 0, 0),
    "forgotten": (torch.clone, 1, 1),
    "backwards": (lambda x: x[interleaved(torch.arange(len(x))).argsort()], 1, 1),
    "half of each head": (
        lambda x: torch.cat(
            [interleaved(h, 8) if at % 2 == 0 else h for at, h in enumerate(x.split(8))]
        ),
        1,
        1,
    ),
    "heads of another size": (lambda x: interleaved(x, 32), 0, 1),
}


def llama_folder(path, tensors, kind="llama"):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    config = {"model_type": kind, "hidden_size": 64, "num_attention_heads": 4}
    (path / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("naming", [renamed, fused], ids=lambda x: x.__name__)
@pytest.mark.parametrize("case", ROWS_IN_METAS_FILE)
def test_metas_names_tell_the_order_of_rows(check, tmp_path, case, naming):
    change, *statuses = ROWS_IN_METAS_FILE[case]
    port = naming(changed(llama(), change, ".q_", ".k_"))
    originals = llama(), llama_folder(tmp_path / "original", llama())
    assert [check(port, x)[0] for x in originals] == statuses


def test_relatives_of_llama_may_keep_the_order_of_rows(check, tmp_path):
    for port, original in (
        (llama(), llama_folder(tmp_path / "original", llama(), "llama4")),
        (llama(extras=True), llama(extras=True)),
    ):
        status, out = check(renamed(port), original)
        assert status == 0 and "a head differently" in out


def test_two_folders_of_one_llama_have_one_order_of_rows(diff, tmp_path):
    a, b = llama_folder(tmp_path / "a", permuted(llama())), llama_folder(tmp_path / "b", llama())
    assert diff(a, b, "--by-content")[0] == 1


@pytest.mark.parametrize("naming", [renamed, fused], ids=lambda x: x.__name__)
def test_gguf_has_the_rows_of_metas_file(diff, tmp_path, naming):
    names = {"model.layers": "blk", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}
    values = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
    metas = permuted(llama())
    for rows, status in (metas, 0), (permuted(metas), 1):
        save_gguf(renamed(rows, names), tmp_path / "a.gguf", values=values, architecture="llama")
        assert diff(tmp_path / "a.gguf", naming(metas), "--by-content")[0] == status


def test_a_square_that_no_layer_transposed(check):
    status, out = check(changed(transposed(llama()), torch.t, "o_proj"), llama())
    assert status == 1 and "out of order: model.layers.*.self_attn.o_proj.weight is square" in out
    status, out = check(changed(llama(), torch.t, "mlp"), llama())
    assert status == 0 and "check: model.layers.*.self_attn.o_proj.weight is square" in out


def test_biases_of_zero_agree_with_any_permutation(check):
    original = changed(llama(extras=True), torch.zeros_like, "1.self_attn.q_proj.b", "k_proj.b")
    assert check(fused(permuted(original)), original)[0] == 0


def test_gguf_says_itself_whether_its_rows_are_permuted(diff, tmp_path):
    names = {"model.layers": "blk", "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k"}
    for architecture, heads, status in ("llama", 4, 0), ("llama", 2, 1), ("qwen2", 4, 1):
        counts = {"head_count": heads, "head_count_kv": heads // 2}
        values = {f"{architecture}.attention.{key}": count for key, count in counts.items()}
        a = renamed(permuted(llama()), names)
        save_gguf(a, tmp_path / "a.gguf", values=values, architecture=architecture)
        assert diff(tmp_path / "a.gguf", llama(), "--by-content")[0] == status


def test_convolutions_with_their_channels_last(check):
    generator = torch.Generator().manual_seed(0)
    b = {f"conv.{at}.weight": torch.randn(8, 8, 3, 3, generator=generator) for at in range(3)}
    a = {f"Conv_{at}/kernel": x.permute(2, 3, 1, 0) for at, x in enumerate(b.values())}
    assert check(a, b)[0] == 0
    a["Conv_1/kernel"] = a["Conv_1/kernel"].transpose(0, 1)
    assert check(a, b)[0] == 1


def upcycled(spread):
    generator, experts = torch.Generator().manual_seed(0), {}
    for layer in range(2):
        for name in "gate", "up":
            shared = torch.randn(32, 16, generator=generator)
            for at in range(24):
                noise = spread * torch.randn(32, 16, generator=generator)
                experts[f"layers.{layer}.experts.{at}.{name}"] = shared + noise
    return dict(sorted(experts.items()))


def stacked(experts, name):
    keys = ([f"layers.{layer}.experts.{at}.{name}" for at in range(24)] for layer in range(2))
    return [torch.stack([experts[key] for key in layer]) for layer in keys]


def gate_up(experts):
    return [
        torch.cat(x, 1) for x in zip(stacked(experts, "gate"), stacked(experts, "up"), strict=True)
    ]


EXPERTS = {
    "renamed": lambda x: renamed(x, {"experts.": "1.moe.", "gate": "w1", "up": "w3"}),
    "stacked": lambda x: {
        f"h.{layer}.{name}": whole
        for name in ("gate", "up")
        for layer, whole in enumerate(stacked(x, name))
    },
    "fused and stacked": lambda x: {f"h.{at}.both": w for at, w in enumerate(gate_up(x))},
    "also transposed": lambda x: {f"h.{at}.both": w.mT for at, w in enumerate(gate_up(x))},
}


@pytest.mark.parametrize("spread", [0, 1e-4, 1e-3, 3e-3, 1])
@pytest.mark.parametrize("case", EXPERTS)
def test_experts_that_are_nearly_alike(check, case, spread):
    original = upcycled(spread)
    status, out = check(EXPERTS[case](original), original)
    assert status == 0, out
    if spread >= 1e-3:
        wrong = exchanged(original, "1.experts.3.", "1.experts.7.")
        assert check(EXPERTS[case](wrong), original)[0] == 1


@pytest.mark.parametrize("case", ["renamed", "stacked"])
def test_gate_and_up_exchanged_in_every_expert(check, case):
    assert check(EXPERTS[case](exchanged(upcycled(1), "gate", "up")), upcycled(1))[0] == 1
