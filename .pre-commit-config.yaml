# The checks of `.ci/run` that take seconds. They use the tools of the active environment, so their
# versions are the ones that `pip install -e ".[dev]"` chose. Turn them on with `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-contracts
        name: import contracts
        entry: lint-imports
        language: system
        types: [python]
        pass_filenames: false
