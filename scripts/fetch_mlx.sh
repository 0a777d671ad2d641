#!/bin/sh
# Fetches MLX's library and headers once, for all build folders: fetch_mlx.sh [FOLDER]
# They come from its makers' wheels, for Metal on Apple Silicon and for the CPU on Linux. Homebrew has only the latest
# version, and MLX's C++ interface changes from one to the next.
set -eu

version=0.32.5
folder=${1:-$(cd "$(dirname "$0")/.." && pwd)/.cache/mlx}
case $(uname -sm) in
"Darwin arm64") wheel=mlx-metal ;;
"Linux x86_64" | "Linux aarch64") wheel=mlx-cpu ;;
*) exit 0 ;;
esac

# The stamp is written last, so it marks a finished fetch.
[ "$(cat "$folder/version" 2>/dev/null)" != $version ] || exit 0
echo "Fetching $wheel $version into $folder"
python3 -m pip install --quiet --upgrade --no-deps --only-binary :all: --target "$folder" $wheel==$version
echo $version >"$folder/version"
