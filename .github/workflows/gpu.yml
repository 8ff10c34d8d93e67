name: GPU

on:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  recipes:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      # With device=cuda, too few GPUs is exit status 2 and any `unsupported` check is status 3.
      - name: Run every recipe on NCCL
        run: |
          mapfile -t recipes < <(basename -s .ipynb notebooks/*/*.ipynb)
          scripts/cookbook run "${recipes[@]}" --out cookbook-runs \
            -p device cuda -p dist_backend nccl -p variant_backend inductor
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-results
          path: cookbook-runs
