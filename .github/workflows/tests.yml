name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  OMP_NUM_THREADS: "1"
  # On Linux, PyPI's torch brings gigabytes of CUDA libraries.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  quick:
    name: Quick tests (${{ matrix.os }}, Python ${{ matrix.python }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11" }
          - { os: ubuntu-latest, python: "3.13" }
          - { os: macos-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the lock
        run: |
          python -m pip install --constraint lock/dev.txt --requirement lock/torch.txt uv
          uv pip install --system --build-constraints lock/dev.txt --no-deps -r lock/dev.txt -e .
      - name: Run the quick tests
        run: python -m pytest -q -n auto @tests/quick.txt
        env:
          # The tests write their files in the default encoding. The next step runs without this.
          PYTHONUTF8: "1"
      - name: Install the wheel and use it
        if: ${{ !cancelled() }}
        run: python scripts/check_install.py --torch "$(grep '^torch' lock/torch.txt | tr -d '\r')"

  newest:
    name: Newest libraries
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test-newest TORCH=torch
      # With no extra, since transformers holds some of our libraries back.
      - name: Install from a git URL and use it
        if: ${{ !cancelled() }}
        run: make check-install TORCH=torch ARGS="git+file://$PWD"

  lowest:
    name: Lowest libraries
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-lowest TORCH="$(python scripts/lowest_versions.py | grep '^torch==')"
