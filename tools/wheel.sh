# shellcheck shell=bash
# Builds against the libtorch of a PyTorch wheel. Sourced by ./dev.

readonly CHECKED_TORCH=2.11.0

# Prints the value of $2 in the version.py of the torch/ folder $1; nothing if that is None.
wheel_fact() { sed -n "s/^$2\b.* = '\(.*\)'$/\1/p" "$1/version.py"; }

# Prints the absolute path of the torch/ folder $1, or refuses it.
usable_wheel() {
  local folder version cuda
  [[ -f $1/version.py && -f $1/include/ATen/ATen.h ]] ||
    die "--torch $1: not the torch/ folder of a PyTorch wheel, which has version.py and include/"
  folder=$(cd "$1" && pwd -P)
  version=$(wheel_fact "$folder" __version__)
  cuda=$(wheel_fact "$folder" cuda)
  [[ $version == 2.1[01].* ]] || die "--torch $1: this is PyTorch $version, not 2.10 or 2.11"
  [[ -n $cuda ]] || die "--torch $1: PyTorch $version was built without CUDA"
  # Our kernels and libtorch share streams and cuBLAS's handles, and so one runtime.
  [[ $cuda == 13.* ]] ||
    die "--torch $1: PyTorch $version is for CUDA $cuda; Lockstep needs its build for CUDA 13 (cu130)"
  [[ -f $folder/lib/libtorch_cuda.so && -f $folder/../nvidia/nccl/include/nccl.h ]] ||
    die "--torch $1: lib/libtorch_cuda.so or ../nvidia/nccl is missing; install torch with pip"
  [[ $folder != *[,:\'\$]* ]] || die "--torch $1: the linker cannot take a path with , : ' or \$"
  printf '%s\n' "$folder"
}

# Runs `bazel build` with the wheel's folder $1 in place of the environment's libtorch.
build_with_wheel() { bazel build --define=torch=wheel "--repo_env=LOCKSTEP_WHEEL=$1" "${@:2}"; }

# Prints a torch/ folder of $CHECKED_TORCH that has only its headers.
wheel_headers() {
  local python draft folder=$CACHE/torch-$CHECKED_TORCH-headers
  if [[ ! -d $folder ]]; then
    python=$(environment package)/bin/python || exit 1
    draft=$(mktemp -d "$folder.XXXXXX")
    say "Downloading PyTorch $CHECKED_TORCH for its headers"
    "$python" -m pip download --quiet --no-cache-dir --no-deps --only-binary :all: \
      --dest "$draft" "torch==$CHECKED_TORCH" >&2 &&
      "$python" "$ROOT/tools/wheel_headers.py" "$draft"/*.whl "$draft/headers" &&
      mv -T "$draft/headers" "$folder"
    rm -rf "$draft"
    [[ -d $folder ]] || die "could not get the headers of PyTorch $CHECKED_TORCH"
  fi
  printf '%s\n' "$folder/torch"
}

# Compiles the targets that are tagged `torch_private`, without what they depend on.
check_torch() {
  local headers targets
  (($# == 0)) || { usage >&2 && exit 2; }
  environment cuda >/dev/null
  headers=$(wheel_headers) || exit 1
  mapfile -t targets < <(bazel query 'attr(tags, "\btorch_private\b", //...)')
  ((${#targets[@]} > 0)) || die "no target is tagged torch_private"
  build_with_wheel "$headers" --keep_going --output_groups=compilation_outputs "${targets[@]}"
}
