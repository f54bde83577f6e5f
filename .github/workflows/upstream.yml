# Fails when moving to vLLM's newest release needs work. The run's summary says what work.
name: upstream
on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  dry-run:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - name: Dry run against the newest release
        shell: bash
        run: scripts/graft rebase latest --dry-run | tee "$RUNNER_TEMP/report"
      - name: Write the summary
        if: ${{ !cancelled() }}
        run: sed 's/^/    /' "$RUNNER_TEMP/report" >>"$GITHUB_STEP_SUMMARY"
