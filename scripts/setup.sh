#!/usr/bin/env bash
# Installs what `make bench` or `make test` is missing: packages with apt, and into
# $DROPFORGE_TOOLS what the distribution cannot give: a CMake or a CUDA compiler from PyPI, and
# for the tests of the optional parts, ONNX Runtime's headers and WebGPU from conda-forge.
# Usage: setup.sh bench|test
set -euo pipefail

tools=${DROPFORGE_TOOLS:?run this through make}
packages=(g++ ninja-build libhwy-dev nlohmann-json3-dev libcli11-dev libssl-dev libyaml-cpp-dev
  libsqlite3-dev)
command -v cmake >/dev/null || packages+=(cmake)
if [[ $1 == test ]]; then
  packages+=(ccache libgtest-dev clang-tidy libomp-dev python3-dev python3-venv)
  # Ubuntu's Chromium is a snap. Without one, the tests that need a browser are skipped.
  if grep -qsx ID=debian /etc/os-release; then packages+=(chromium chromium-driver); fi
fi

apt_install() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here, so these are taken to be installed: $*" >&2
    return
  fi
  local package missing=() sudo=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || {
      echo "As root, run: apt-get install ${missing[*]}" >&2
      exit 2
    }
    sudo=(sudo)
  fi
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

pip_install() {
  if [[ ! -x $tools/venv/bin/pip ]]; then
    apt_install python3-venv
    python3 -m venv "$tools/venv"
  fi
  echo "Installing $* in $tools"
  "$tools/venv/bin/pip" install --quiet "$@"
}

conda_install() {
  local folder=$tools/$1
  shift
  [[ ! -e $folder/installed ]] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "There is no micromamba, so the tests that need these are skipped: $*" >&2
    return
  fi
  echo "Installing $* in $folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
  touch "$folder/installed"
}

at_least() { printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }

apt_install "${packages[@]}"

if [[ $1 == test ]]; then
  conda_install onnxruntime --no-deps 'onnxruntime-cpp=1.24.2=*cpu'
fi
if [[ $1 == test || ${ARGS:-} == *webgpu* ]]; then
  conda_install webgpu wgpu-native=27 webgpu-headers mesa-lavapipe libvulkan-loader
fi

if ! at_least "$(cmake --version | awk 'NR == 1 { print $3 }')" 3.25; then
  pip_install 'cmake>=3.25,<4'
  mkdir -p "$tools/bin"
  ln -sf "$tools"/venv/bin/{cmake,ctest} "$tools/bin"
fi

# The same places that CMakeLists.txt looks in.
search=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:${CUDA_PATH:-/usr/local/cuda}/bin
if [[ -z ${CUDACXX:-} ]] && ! PATH=$search command -v nvcc >/dev/null &&
  driver=$(nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader 2>/dev/null); then
  if ! at_least "$driver" 580; then
    echo "There is an NVIDIA GPU but no nvcc, and its driver, $driver, is too old for CUDA 13." \
      "Install driver 580 or later to use the GPU. This build is for the CPU." >&2
    exit 0
  fi
  pip_install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2'
  cuda=$(echo "$tools"/venv/lib/python3*/site-packages/nvidia/cu13)
  # nvcc and CMake expect these two names, which a wheel cannot carry: it holds no links.
  ln -sfn lib "$cuda/lib64"
  ln -sf libcudart.so.13 "$cuda/lib/libcudart.so"
  ln -sfn "$cuda" "$tools/cuda"
fi
