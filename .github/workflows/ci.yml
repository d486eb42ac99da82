name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

# Every job runs in Debian 12, where the pinned HIP compiler comes from, and needs no GPU.
# The matrices have the oldest torch that we allow and the newest, which is `2.*`.
jobs:
  checks:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          torch: 2.13.0
      - run: micromamba create -y -q -p "$RUNNER_TEMP/actionlint" --override-channels -c conda-forge actionlint
      - run: '"$RUNNER_TEMP/actionlint/bin/actionlint"'
      - run: .ci/run

  quick:
    name: The quick tests, Python ${{ matrix.python }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: 2.10.0 }
          - { python: "3.14", torch: 2.* }
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          torch: ${{ matrix.torch }}
      - run: make test-fast

  transformers:
    name: The oldest transformers, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: [2.10.0, 2.*]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          torch: ${{ matrix.torch }}
      - run: make test-transformers

  cuda:
    name: CUDA ${{ matrix.architecture }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        architecture: ["8.0", "8.9", "9.0", "10.0", "12.0"]
        torch: [2.10.0, 2.*]
    env:
      TORCH_CUDA_ARCH_LIST: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          torch: ${{ matrix.torch }}
      - run: make test
      - run: make audit

  rocm:
    name: ROCm ${{ matrix.architecture }}, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        architecture: [gfx90a, gfx942, gfx950, gfx1100, gfx1101, gfx1102, gfx1103, gfx1150, gfx1151, gfx1200, gfx1201]
        torch: [2.10.0, 2.*]
    env:
      PYTORCH_ROCM_ARCH: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
        with:
          torch: ${{ matrix.torch }}
      # Builds, audits and emulates.
      - run: make test-rocm ARGS="-k $PYTORCH_ROCM_ARCH"
