name: GPU

# Never on pull requests: a self-hosted runner must not run strangers' code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  nccl:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      # With NCCL this also installs Composer, and fails if its tests cannot run.
      - run: python3 run.py -s distributed -- --ranks-backend=nccl
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-nccl
          path: reports/
