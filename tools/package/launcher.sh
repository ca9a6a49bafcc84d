#!/bin/sh
# bin/lockstep-worker in an archive without libtorch: runs the worker with a wheel's libraries.
set -eu
release=@RELEASE@ # The worker is compiled for its classes, which any other may lay out differently.

refuse() {
  echo "lockstep-worker: needs PyTorch $release for CUDA 13, but $1. Activate the Python" \
    "environment that has it, or set LOCKSTEP_TORCH to its torch/ folder." >&2
  exit 1
}

torch=${LOCKSTEP_TORCH:-}
if [ -z "$torch" ]; then
  # Without importing it, which takes seconds, and without looking in the working directory.
  torch=$(cd / && python3 -c 'import importlib.util as u
print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null) ||
    refuse "no python3 on PATH has PyTorch"
fi
[ -f "$torch/version.py" ] || refuse "$torch has no version.py"
torch=$(cd "$torch" && pwd -P)
version=$(sed -n "s/^__version__ = '\(.*\)'$/\1/p" "$torch/version.py")
cuda=$(sed -n "s/^cuda\b.* = '\(.*\)'$/\1/p" "$torch/version.py")
[ -n "$cuda" ] || refuse "$torch is $version, without CUDA"
[ "${version%%+*} ${cuda%%.*}" = "$release 13" ] || refuse "$torch is $version for CUDA $cuda"

libraries=$torch/lib
for folder in "${torch%/*}"/nvidia/*/lib; do
  [ -d "$folder" ] || refuse "there are no CUDA libraries in ${torch%/*}/nvidia"
  libraries=$libraries:$folder
done
export LD_LIBRARY_PATH="$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$(readlink -f "$0")-cuda" "$@"
