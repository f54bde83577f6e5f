# On a tag such as v0.36.0+graft.1: pushes the images, and makes a release with the wheels.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  test:
    uses: ./.github/workflows/test.yml
  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
      GRAFT_ARCHITECTURES: ${{ vars.GRAFT_ARCHITECTURES }}
      GRAFT_BASE_IMAGE: ${{ vars.GRAFT_BASE_IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for two base images
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/ghc
      - name: Install buildah and the emulator
        run: sudo apt-get update -qq && sudo apt-get install -y -qq buildah qemu-user-static
      - name: Build the wheels, and push the images
        run: |
          buildah login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          .ci/release "$GITHUB_REF_NAME" "ghcr.io/${GITHUB_REPOSITORY,,}" "$RUNNER_TEMP/release"
      - name: Make the release
        run: |
          cd "$RUNNER_TEMP/release"
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag \
            --notes "Image: \`$(cat image.txt)\`" ./*.whl SHA256SUMS
