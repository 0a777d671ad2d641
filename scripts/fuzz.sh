#!/bin/bash
# Fuzzes the readers of GGUF files and of Ollama's manifests, with clang's libFuzzer and sanitizers.
# usage: scripts/fuzz.sh [SECONDS]        (for each; 60 by default). What it finds stays in build-fuzz/work.
set -euo pipefail
cd "$(dirname "$0")/.."
data=$PWD/tests/data
CC=clang cmake -B build-fuzz -G Ninja -DRIDGE_FUZZ=ON -DRIDGE_SANITIZE=ON -DRIDGE_CUDA=OFF -DRIDGE_GRAMMAR=OFF \
    -DRIDGE_CURL=OFF -DRIDGE_MLX=OFF --log-level=WARNING
cmake --build build-fuzz --target gguf_fuzz ollama_fuzz
mkdir -p build-fuzz/work/{gguf,ollama,blobs,manifests/host/library/name}
cd build-fuzz/work

layer() { # TYPE FILE
    digest=$(sha256sum < "$2" | cut -c1-64)
    cp "$2" "blobs/sha256-$digest"
    printf '{"mediaType":"application/vnd.ollama.image.%s","digest":"sha256:%s","name":"%s"}' "$1" "$digest" "${2##*/}"
}
model=$data/tiny/qwen3_5-mlx
echo "{\"layers\":[$(layer json "$model/config.json"),$(layer tensor "$model/model.safetensors")]}" > ollama/manifest
cp "$data"/gguf/*.gguf "$data/formats/blocks.gguf" gguf

for reader in gguf ollama; do
    "../${reader}_fuzz" $reader -max_total_time="${1:-60}" -malloc_limit_mb=256 -verbosity=0 -print_final_stats=1
done
