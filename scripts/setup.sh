#!/bin/sh
# Installs what is missing to build Ridge (`setup.sh build`) or also to test it (`setup.sh test`).
# It looks for the tools and libraries themselves, so those from any other source count too.
set -eu
cd "$(dirname "$0")/.."

missing=

# need PACKAGE PROBE...: notes Debian's PACKAGE as missing if the probe fails.
need() {
    package=$1
    shift
    "$@" >/dev/null 2>&1 || missing="$missing $package"
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E -
}

need_for_build() {
    need build-essential command -v "${CXX:-c++}"
    need cmake command -v cmake
    need ninja-build command -v ninja
    need pkg-config command -v pkg-config
    need libjson-c-dev pkg-config --exists json-c
    need libpcre2-dev pkg-config --exists libpcre2-8
    need libutf8proc-dev pkg-config --exists libutf8proc
    need python3-pip python3 -m pip --version
    need libevent-dev pkg-config --exists libevent_extra
    need libcurl4-openssl-dev pkg-config --exists libcurl
    need libssl-dev pkg-config --exists libcrypto
    need libedit-dev pkg-config --exists libedit
}

need_for_tests() {
    need libcmocka-dev pkg-config --exists cmocka
    need libsimde-dev has_header simde/simde-features.h
    need clang-tidy command -v clang-tidy
    need python3-venv python3 -c "import ensurepip"
}

install_packages() {
    [ -n "$missing" ] || return 0
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    if ! command -v apt-get >/dev/null || ! command -v "${sudo:-true}" >/dev/null; then
        echo "Install these packages (named as in Debian), then try again:$missing" >&2
        exit 1
    fi
    echo "Installing$missing"
    $sudo apt-get update -qq || echo "Going on with the package lists already here." >&2
    # shellcheck disable=SC2086 # one word for each package
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ca-certificates $missing
}

# The copy of the requirements is made last, so it marks a finished environment.
install_python_tools() {
    cmp -s tests/requirements.txt .venv/requirements.txt && return
    echo "Installing the Python test tools in .venv"
    python3 -m venv --clear .venv
    .venv/bin/pip install --quiet --requirement tests/requirements.txt
    cp tests/requirements.txt .venv/requirements.txt
}

case ${1-} in
build)
    need_for_build
    install_packages
    scripts/build_xgrammar.sh || echo "Going on without grammars: tool calls will not be held to their schemas." >&2
    ;;
test)
    need_for_build
    need_for_tests
    install_packages
    scripts/build_xgrammar.sh
    install_python_tools
    ;;
*)
    echo "Usage: $0 build|test" >&2
    exit 2
    ;;
esac
