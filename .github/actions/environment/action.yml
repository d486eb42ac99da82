name: Environment
description: Make .venv with one torch version, and offer micromamba. The make targets install everything else.
inputs:
  torch:
    description: The torch version
    required: true
runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - shell: bash
      env:
        TORCH: ${{ inputs.torch }}
      run: |
        python3 -m venv .venv
        .venv/bin/pip install --no-cache-dir "torch==$TORCH"
