# shellcheck shell=bash
# Installs the conda environments of deploy/environments into the user's cache. Sourced by ./dev.

readonly MICROMAMBA_VERSION=2.9.0-0
readonly MICROMAMBA_SHA256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

say() { printf '%s\n' "$*" >&2; }

die() {
  say "dev: $*"
  exit 1
}

# Prints the path of a conda-compatible installer, downloading micromamba if there is none.
installer() {
  local name
  for name in micromamba mamba conda; do
    type -P "$name" && return
  done
  local path="$CACHE/micromamba-$MICROMAMBA_VERSION/micromamba"
  if [[ ! -x $path ]]; then
    local url="https://github.com/mamba-org/micromamba-releases/releases/download"
    url+="/$MICROMAMBA_VERSION/micromamba-linux-64"
    say "Downloading micromamba $MICROMAMBA_VERSION"
    mkdir -p "${path%/*}"
    if type -P curl >/dev/null; then
      curl --fail --location --silent --show-error --max-time 600 --output "$path.part" "$url"
    else
      wget --quiet --timeout 600 --output-document "$path.part" "$url"
    fi || die "could not download $url; put micromamba, mamba or conda on PATH and try again"
    if ! sha256sum --check --status <<<"$MICROMAMBA_SHA256  $path.part"; then
      rm -f "$path.part"
      die "$url does not have the expected SHA-256"
    fi
    chmod +x "$path.part"
    mv "$path.part" "$path"
  fi
  printf '%s\n' "$path"
}

# Prints where environment $1 lives. The folder is named after the file's hash, so checkouts
# share it and an edit makes a new one.
environment_path() {
  local hash
  hash=$(sha256sum <"$ROOT/deploy/environments/$1.yml")
  printf '%s\n' "$CACHE/envs/$1-${hash:0:12}"
}

# Installs environment $1 unless it is there, and prints its path.
environment() {
  local prefix file="$ROOT/deploy/environments/$1.yml"
  prefix=$(environment_path "$1")
  if [[ ! -e $prefix/.complete ]]; then
    [[ $(uname -sm) == "Linux x86_64" ]] || die "Lockstep builds on Linux x86-64, not $(uname -sm)"
    mkdir -p "$CACHE/envs"
    (
      flock --timeout 3600 9 || die "another ./dev has been installing $prefix for an hour"
      [[ ! -e $prefix/.complete ]] || exit 0
      local tool packages wheels
      tool=$(installer)
      mapfile -t packages < <(sed -n '/^  - pip:$/d; s/^  - //p' "$file")
      mapfile -t wheels < <(sed -n 's/^      - //p' "$file")
      say "Installing the $1 environment into $prefix"
      rm -rf "$prefix"
      # The override lets the GPU libraries install on a machine without a driver.
      CONDA_OVERRIDE_CUDA=13.0 MAMBA_ROOT_PREFIX="${MAMBA_ROOT_PREFIX:-$CACHE/mamba}" \
        "$tool" create --quiet --yes --prefix "$prefix" \
        --override-channels --channel conda-forge "${packages[@]}" >&2 ||
        die "could not install $file"
      if ((${#wheels[@]} > 0)); then
        "$prefix/bin/python" -s -m pip install --quiet --root-user-action ignore "${wheels[@]}" >&2 ||
          die "could not install the pip packages of $file"
      fi
      touch "$prefix/.complete"
    ) 9>"$prefix.lock" || exit 1
  fi
  printf '%s\n' "$prefix"
}
