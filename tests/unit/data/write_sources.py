"""Writes one corpus in every format, and the Megatron pairs that it should become.

Usage: write_sources.py TOKENIZER FOLDER
"""

import gzip
import itertools
import json
import struct
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer

from tests.support.mixed_text import mixed_text


def write_pair(prefix: Path, tokenizer: Tokenizer, texts: list[str]) -> None:
    end = tokenizer.token_to_id("<|endoftext|>")
    documents = [[*tokenizer.encode(text).ids, end] for text in texts]
    count = len(documents)
    lengths = [len(ids) for ids in documents]
    offsets = [0, *itertools.accumulate(2 * length for length in lengths)][:-1]
    prefix.with_suffix(".bin").write_bytes(
        struct.pack(f"<{sum(lengths)}H", *itertools.chain(*documents))
    )
    prefix.with_suffix(".idx").write_bytes(
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
        + struct.pack(f"<{count}i{count}q{count + 1}q", *lengths, *offsets, *range(count + 1))
    )


def main() -> None:
    tokenizer, folder = Tokenizer.from_file(sys.argv[1]), Path(sys.argv[2])
    whole = mixed_text(1, 400_000)
    texts = [whole[start : start + 700] for start in range(0, len(whole), 700)]
    write_pair(folder / "records", tokenizer, texts)

    rows = [{"id": i, "body": body} for i, body in enumerate([texts[0], "", None, *texts[1:]])]
    lines = "".join(json.dumps(row, ensure_ascii=row["id"] == 5) + "\n" for row in rows).encode()
    halves = (lines[:99_999], lines[99_999:])
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(b"".join(gzip.compress(half, 1) for half in halves))
    (folder / "a.jsonl.zst").write_bytes(
        b"".join(pyarrow.compress(half, "zstd", asbytes=True) for half in halves)
    )
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=150)
    pyarrow.parquet.write_table(table, folder / "b.parquet", compression="zstd", use_dictionary=[])

    text = whole.replace("\r", "").strip("\n") + "\n"
    write_pair(folder / "text", tokenizer, [text])
    (folder / "a.txt").write_bytes(text.encode())
    (folder / "windows.txt").write_bytes(text[:-1].replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "a.txt.gz").write_bytes(gzip.compress(text.encode(), 1))


if __name__ == "__main__":
    main()
