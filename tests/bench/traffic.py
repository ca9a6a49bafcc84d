"""The launches, memory traffic and host's time of a bf16 Llama layer on the CUDA kernels."""

import json
import statistics

from tests.bench.harness import Bench, Json, built, output_of, print_table

_TOKENS = 128
# Hidden size, intermediate size, heads and key-value heads.
_LAYERS = {"1b": (2048, 5632, 32, 4), "8b": (4096, 14336, 32, 8), "135m": (576, 1536, 9, 3)}
_SMALLEST = (16, 16, 2, 1)


def _least_bytes(hidden: int, intermediate: int, heads: int, kv_heads: int) -> int:
    """With one pass between each two products, which reads and writes each tensor once."""
    norms = 2 * (4 + 4) * hidden  # Two terms, their sum and its norm; and as many going back.
    swiglu = (3 + 5) * intermediate
    rotation = (2 + 2) * (heads + kv_heads) * (hidden // heads)
    return 2 * _TOKENS * (norms + swiglu + rotation)


def run(bench: Bench) -> None:
    program = built("tests/bench", "layer_bench")

    def measure(what: str, layer: tuple[int, ...], tokens: int) -> Json:
        keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
        llama = ", ".join(f"{key}: {size}" for key, size in zip(keys, layer, strict=True))
        result: Json = json.loads(output_of(program, what, llama, tokens))
        return result

    rows = []
    for name, layer in _LAYERS.items():
        cost = measure("traffic", layer, _TOKENS)
        per_token, ratio = cost["bytes"] / _TOKENS, cost["bytes"] / _least_bytes(*layer)
        rows.append([name, f"{cost['launches']:.0f}", f"{per_token:,.0f}", f"{ratio:.3f}"])
    print_table(
        "One layer, forward and backward; bytes are those outside products and attention",
        ["Layer of", "Launches", "Bytes a token", "Times the least"],
        rows,
    )
    seconds = statistics.median(
        measure("host", _SMALLEST, 2)["seconds"] for _ in range(bench.rounds)
    )
    print(f"\nThe host's time for it, with kernels that do nothing: {seconds * 1e6:.0f} us")
