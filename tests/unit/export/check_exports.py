"""Loads exported folders with transformers, and holds them against their checkpoints' shards.

check_exports (CHECKPOINT FOLDER TOKENIZER)...   TOKENIZER is `bytes` or a tokenizer.json
"""

import sys
from itertools import batched
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer
from transformers.pytorch_utils import Conv1D

from tests.unit.checkpoint.reassemble import reassemble

TEXT = "abab ab é\n<end>a"


def check(checkpoint: str, folder: str, tokenizer: str) -> str:
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report

    stored = reassemble(Path(checkpoint))
    for name, parameter in model.named_parameters():
        expected = stored[f"model/{name}"]
        if expected.dtype != model.dtype:
            expected = stored.get(f"master/{name}", expected).to(model.dtype)
        if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
            expected = expected.t()
        torch.testing.assert_close(parameter, expected, rtol=0, atol=0, equal_nan=True, msg=name)

    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    ids = loaded(TEXT).input_ids
    if tokenizer == "bytes":
        assert ids == list(TEXT.encode()) and loaded.decode(ids) == TEXT, ids
    else:
        assert ids == Tokenizer.from_file(tokenizer).encode(TEXT).ids, ids
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    ends = f"{model.config.eos_token_id} {loaded.eos_token}"
    return f"{kind.__name__} {model.dtype} {'tied' if tied else 'untied'} {ends}"


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for arguments in batched(sys.argv[1:], 3):
        print(check(*arguments))
