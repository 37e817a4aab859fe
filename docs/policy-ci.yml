# A GitHub Actions workflow for a repository that holds aegis.toml and policies/, as `aegis init`
# writes them. Copy it to .github/workflows/, and set these in the repository's settings:
#
#   AEGIS_SOURCE          variable  The Git URL of Aegis's source
#   AEGIS_REV             variable  The commit to build: that of your gateway, as a full hash
#   AEGIS_SERVER          variable  The gateway's admin listener, which the runner must be able to reach
#   AEGIS_OPERATOR_TOKEN  secret    The token of an operator with the role `approver`
#
# Whoever can push a branch can read that secret, and an approver can decide the approvals that name
# no group. Give CI an operator of its own, in no group, and name a group in each @approval.
#
# The `aegis` steps are tested against a real gateway. The workflow as a whole has not run on GitHub.
name: Policies

on: pull_request

permissions:
  contents: read

concurrency:
  group: policies-${{ github.ref }}
  cancel-in-progress: true

# Named like this, bash runs with pipefail, so that `tee` hides no failure.
defaults:
  run:
    shell: bash

jobs:
  policies:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # Restored and saved apart, so that a failing policy does not cost the build.
      - id: cache
        uses: actions/cache/restore@v4
        with:
          path: ~/.cargo/bin/aegis
          key: aegis-${{ runner.os }}-${{ runner.arch }}-${{ vars.AEGIS_REV }}

      - name: Install Aegis
        if: steps.cache.outputs.cache-hit != 'true'
        env:
          AEGIS_SOURCE: ${{ vars.AEGIS_SOURCE }}
          AEGIS_REV: ${{ vars.AEGIS_REV }}
        run: |
          rustup toolchain install stable --profile minimal --no-self-update
          cargo +stable install --locked --git "${AEGIS_SOURCE:?}" --rev "${AEGIS_REV:?}" aegis-gateway

      - if: steps.cache.outputs.cache-hit != 'true'
        uses: actions/cache/save@v4
        with:
          path: ~/.cargo/bin/aegis
          key: ${{ steps.cache.outputs.cache-primary-key }}

      - name: Check
        run: aegis policy check

      - name: Test
        run: aegis policy test --junit policy-tests.xml --cover-all

      - if: ${{ !cancelled() && hashFiles('policy-tests.xml') != '' }}
        uses: actions/upload-artifact@v4
        with:
          name: policy-tests
          path: policy-tests.xml

      # It only reports. With `--fail-on escape` it fails too.
      - name: Fuzz
        run: aegis policy fuzz --format markdown | tee -a "$GITHUB_STEP_SUMMARY"

      # It fails if a past decision would change or cannot be made again; see `--fail-on`.
      # Only this step has AEGIS_SERVER, which would have `fuzz` try the gateway's policies instead.
      # Pull requests from forks get no secrets, so they have no backtest.
      - name: Backtest
        if: github.event.pull_request.head.repo.full_name == github.repository
        env:
          AEGIS_SERVER: ${{ vars.AEGIS_SERVER }}
          AEGIS_OPERATOR_TOKEN: ${{ secrets.AEGIS_OPERATOR_TOKEN }}
        run: |
          aegis policy backtest policies --with-config aegis.toml --since 7d --format markdown |
            tee -a "$GITHUB_STEP_SUMMARY"
