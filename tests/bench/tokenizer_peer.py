"""Encodes JSON Lines by the tokenizers library's fastest call, and prints the seconds of that call.

tokenizer_peer.py TOKENIZER INPUT OUTPUT   OUTPUT gets the ids, in 16 bits each
"""

import json
import sys
import time
from array import array
from pathlib import Path

from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file(sys.argv[1])
texts = [json.loads(line)["text"] for line in Path(sys.argv[2]).read_bytes().splitlines()]
start = time.perf_counter()
encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
print(time.perf_counter() - start)
Path(sys.argv[3]).write_bytes(b"".join(array("H", each.ids).tobytes() for each in encodings))
