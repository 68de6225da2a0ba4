repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import contracts
        entry: python3 run.py -s lint
        language: system
        pass_filenames: false
