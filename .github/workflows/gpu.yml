name: GPU

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  recipes:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 480
    steps:
      - uses: actions/checkout@v4
      # With device=cuda, too few GPUs or any `unsupported` check is exit status 3.
      - name: Run every recipe on NCCL
        run: scripts/cookbook sweep grids/gpu.yaml --out cookbook-runs
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-results
          path: cookbook-runs
