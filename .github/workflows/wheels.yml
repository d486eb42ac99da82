name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        # The images that torch's own wheels are built in, which have an old glibc and the vendor's toolkit.
        include:
          - { vendor: cuda, image: cuda13.0 }
          - { vendor: rocm, image: rocm7.1 }
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - name: Build, then install outside the checkout and run the demo
        env:
          VENDOR: ${{ matrix.vendor }}
          IMAGE: pytorch/manylinux2_28-builder:${{ matrix.image }}
        run: |
          docker run --rm --interactive --volume "$PWD:/source" --workdir /source --env VENDOR "$IMAGE" bash -e <<'END'
          export PATH=/opt/python/cp311-cp311/bin:$PATH PIP_NO_CACHE_DIR=1
          make "wheel-$VENDOR" </dev/null
          .venv/bin/pip install --no-deps --target /installed dist/"$VENDOR"/*.whl
          cd /installed
          /source/.venv/bin/python -m attnmux demo
          END
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.vendor }}
          path: dist/${{ matrix.vendor }}/*.whl
