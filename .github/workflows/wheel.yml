name: Wheel

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Build and audit
        # The runner's CONDA is the folder of its Miniconda, where make expects the program.
        run: make wheel CONDA="$CONDA/bin/conda"
      - name: Self-check, with no compiler on PATH
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv env
          env/bin/pip install --no-cache-dir "$GITHUB_WORKSPACE"/dist/*.whl
          PATH="$PWD/env/bin" mmext selfcheck
      - uses: actions/upload-artifact@v5
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: wheel
      - name: Attach the wheel to the tag's release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes
          gh release upload "$GITHUB_REF_NAME" ./*.whl --clobber
