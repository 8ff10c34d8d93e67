name: GPU

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  recipes:
    # These actions run on Node 24, which needs version 2.327.1 or newer of the runner.
    runs-on: [self-hosted, gpu]
    timeout-minutes: 480
    steps:
      - uses: actions/checkout@v7
        with:
          clean: false # Keeps .venv, and the finished cells of a sweep that ran out of time.
      - run: scripts/cookbook doctor -p device cuda
      # Too few GPUs, or a check that should run on them and is `unsupported`, is exit status 3.
      - name: Run every recipe on NCCL
        run: scripts/cookbook sweep grids/gpu.yaml --out cookbook-runs
      - if: always()
        uses: actions/upload-artifact@v7
        with:
          name: gpu-results
          path: cookbook-runs
