#!/bin/sh
# Builds xgrammar's static library once, for all build folders: build_xgrammar.sh [FOLDER]
# Its wheel has no such library. pip checks the source package's digest, and neither builds nor installs it.
set -eu

version=0.2.9
digest=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
folder=${1:-$(cd "$(dirname "$0")/.." && pwd)/.cache/xgrammar}

# The stamp is written last, so it marks a finished build.
[ "$(cat "$folder/digest" 2>/dev/null)" != $digest ] || exit 0
echo "Building xgrammar $version in $folder, which takes a few minutes"
mkdir -p "$folder/include"
folder=$(cd "$folder" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

echo "xgrammar==$version --hash=sha256:$digest" >requirements.txt
python3 -m pip download --quiet --no-deps --no-binary xgrammar --requirement requirements.txt
tar -xzf xgrammar-$version.tar.gz --strip-components=1

# Ridge writes its own grammars. The converters from other notations only have to link, so they are not optimized.
# shellcheck disable=SC2016 # expanded by the inner shell
printf '%s\n' cpp/*.cc cpp/support/*.cc cpp/converter_ext/*.cc | xargs -n 1 -P "$(getconf _NPROCESSORS_ONLN)" sh -c '
    case $0 in *converter* | *structural_tag*) level=0 ;; *) level=2 ;; esac
    "${CXX:-c++}" -std=c++17 -O$level -w -fPIC -fvisibility=hidden -DXGRAMMAR_ENABLE_CPPTRACE=0 \
        -DXGRAMMAR_LOG_CUSTOMIZE=1 -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include -c "$0"'
ar rcs libxgrammar.a ./*.o
cp -R include/xgrammar 3rdparty/dlpack/include/dlpack "$folder/include"
cp libxgrammar.a LICENSE NOTICE "$folder"
echo $digest >"$folder/digest"
