#!/usr/bin/env bash
# Runs clang-tidy on every C++ file that a build compiles, and on the example.
# Usage: tidy.sh BUILD_FOLDER JOBS
set -euo pipefail

find src onnxruntime tests examples wiki -name '*.cpp' | sort | while read -r file; do
  # Without nvcc, the files that launch kernels are not in the build and lack their headers.
  if [[ $file == examples/* ]] || grep -qF "/$file\"" "$1/compile_commands.json"; then
    echo "$file"
  fi
done | xargs --max-procs="$2" --max-args=1 --verbose clang-tidy -p "$1" --quiet
