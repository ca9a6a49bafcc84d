"""Unpacks the headers and the version of a PyTorch wheel into a folder."""

import sys
import zipfile

if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1]) as wheel:
        kept = ("torch/include/", "torch/version.py")
        wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if name.startswith(kept)])
