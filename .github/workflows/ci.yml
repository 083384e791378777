name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # Debian, since .ci/run installs its packages, and Ubuntu's Chromium is a snap.
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/adjudge/standins
            ~/.cache/huggingface
          key: models-${{ hashFiles('tests/support/standins.py') }}
      - run: .ci/run

  packages:
    uses: ./.github/workflows/packages.yml
