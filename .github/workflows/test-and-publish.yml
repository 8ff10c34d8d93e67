name: Test and publish

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The scripts install torch with its CUDA libraries, which take about 7 GB. pip keeps no copy of
  # the wheels, because that would take gigabytes more and crowd out Inductor's caches on GitHub.
  PIP_NO_CACHE_DIR: "1"
  # Each job deletes these preinstalled toolchains to make room.
  UNUSED_TOOLCHAINS: /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

jobs:
  test:
    name: Tests, part ${{ matrix.shard }} of 4
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf $UNUSED_TOOLCHAINS
      # These are the packages that .ci/run installs, apart from Chromium. The browser tests use
      # the runner's Google Chrome instead, because Ubuntu ships Chromium only as a snap.
      - name: Install the system packages
        run: |
          sudo apt-get update
          sudo apt-get install -y g++ iproute2 patch curl
          google-chrome --version
      - name: Allow the user namespaces that the sandbox and the two-node checks use
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      # The cache usually comes from an earlier commit, so no test may depend on a cold cache.
      # A test that needs one must point TORCHINDUCTOR_CACHE_DIR at a folder of its own.
      - name: Restore Inductor's cache
        id: inductor
        uses: actions/cache/restore@v5
        with:
          path: /tmp/torchinductor_runner
          key: inductor-${{ hashFiles('requirements.txt') }}-${{ matrix.shard }}-${{ github.sha }}
          restore-keys: |
            inductor-${{ hashFiles('requirements.txt') }}-${{ matrix.shard }}-
            inductor-${{ hashFiles('requirements.txt') }}-
      - run: scripts/test --shard ${{ matrix.shard }}/4
      # The cache is saved after a failed test too, so that the run with the fix starts warm.
      - name: Save Inductor's cache
        if: ${{ !cancelled() && steps.inductor.outcome == 'success' && steps.inductor.outputs.cache-hit != 'true' }}
        uses: actions/cache/save@v5
        with:
          path: /tmp/torchinductor_runner
          key: ${{ steps.inductor.outputs.cache-primary-key }}

  # torch-xla needs an older torch, so this job builds its environment from requirements-xla.txt.
  xla:
    name: XLA
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf $UNUSED_TOOLCHAINS
      - name: Allow the user namespaces that the sandbox uses
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/xla test

  site:
    name: Build the site
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf $UNUSED_TOOLCHAINS
      - run: scripts/site build
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  publish:
    name: Publish the site
    if: github.event_name == 'push'
    needs: [test, xla, site]
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
