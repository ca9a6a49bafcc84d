"""Uses a cache through huggingface_hub: reads `test/plain` offline, and downloads `test/other`.

python_client CACHE ENDPOINT
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache
from huggingface_hub.file_download import _CACHED_NO_EXIST

cache, endpoint = sys.argv[1:]
path = hf_hub_download("test/plain", "model.safetensors", cache_dir=cache, local_files_only=True)
print(Path(path).parent)
absent = try_to_load_from_cache("test/plain", "tokenizer_config.json", cache_dir=cache)
print("absent" if absent is _CACHED_NO_EXIST else "unknown", scan_cache_dir(cache).warnings)
for name in ("config.json", "model.safetensors"):
    hf_hub_download("test/other", name, cache_dir=cache, endpoint=endpoint, token=False)
