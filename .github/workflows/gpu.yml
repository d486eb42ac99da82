# Runs on self-hosted runners, so never for a pull request. The repository variables NVIDIA_RUNNERS and AMD_RUNNERS hold
# the labels of those that exist, as JSON such as ["sm90"] or ["gfx942", "gfx1100"]; an unset one skips its job.
name: GPU

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The runner needs Python, make, a C++ compiler and the CUDA toolkit.
  nvidia:
    if: vars.NVIDIA_RUNNERS != ''
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        gpu: ${{ fromJSON(vars.NVIDIA_RUNNERS || '["sm90"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: make test-gpu
      - run: make memcheck

  # The runner needs make, ROCm, and a python3 that has ROCm's torch.
  amd:
    if: vars.AMD_RUNNERS != ''
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        gpu: ${{ fromJSON(vars.AMD_RUNNERS || '["gfx942"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv --system-site-packages .venv
      - run: make test-gpu
