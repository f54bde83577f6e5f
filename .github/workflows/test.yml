name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for vLLM's dependencies
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - uses: actions/cache@v4
        with:
          path: ~/.cache/graft/downloads
          key: upstream-${{ hashFiles('patches/upstream.sha256') }}
      - run: .ci/run
