name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # A newer clippy brings new complaints.
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy, rustfmt
      - run: .ci/run

  arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95.0
        with:
          components: clippy
      - run: cargo clippy --locked --release -p tensorkeep-kernels -p tensorkeep-transform --all-targets -- -D warnings
      - run: cargo test --locked --release -p tensorkeep-kernels -p tensorkeep-transform

  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.14
            3.11
      - uses: dtolnay/rust-toolchain@1.95.0
      # Two builds of torch, with their CUDA libraries, need more room than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make --keep-going test-versions

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          args: --locked --sdist --out dist
          manylinux: "2_28"
      - name: Run the demo from the wheel
        run: |
          pip install dist/*.whl
          python examples/demo/demo.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
