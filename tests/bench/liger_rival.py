"""transformers' Llama with Liger's kernels, on one device and random tokens.

It takes pytorch_baseline.py's arguments and prints the same figures. As under transformers'
Trainer, the weights stay in fp32 and autocast lowers them.
"""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

from tests.bench.pytorch_baseline import common_arguments, measuring, serve, set_up


def main() -> None:
    parser = common_arguments(__doc__, precisions=["bf16"])
    args = parser.parse_args()
    if args.compile:
        parser.error("--compile: Liger's kernels take the compiler's place")
    w, device = set_up(args)
    apply_liger_kernel_to_llama()
    config = LlamaConfig(
        vocab_size=w["vocab"],
        hidden_size=w["hidden"],
        intermediate_size=w["intermediate"],
        num_hidden_layers=w["layers"],
        num_attention_heads=w["heads"],
        num_key_value_heads=w["kv_heads"],
        max_position_embeddings=w["sequence"],
        rms_norm_eps=1e-5,
        use_cache=False,
    )
    with device:
        model = LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step() -> None:
        tokens = torch.randint(w["vocab"], (w["global_batch"], w["sequence"])).to(device)
        batches = tokens.split(w["micro_batch"])
        for batch in batches:
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(input_ids=batch, labels=batch).loss
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    serve(args, measuring(w, device, step))


if __name__ == "__main__":
    main()
