name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # In Debian 12, because the compiler's warnings and clang-tidy's checks are errors, and differ between versions.
  linux:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container:
      image: debian:12
      options: --init # the server's tests need orphans reaped
    timeout-minutes: 45
    steps:
      - run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - run: make test

  macos:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make test
