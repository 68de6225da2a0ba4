name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", sessions: unit distributed tools oldest_pytest wheel }
          - { python: "3.11", sessions: lint composer }
          - { python: "3.13", sessions: unit distributed emulated tools wheel }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python run.py -s ${{ matrix.sessions }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-${{ matrix.python }}
          path: reports/
          if-no-files-found: ignore
