# `pre-commit install` runs CI's own lint before each commit, with the versions that pyproject.toml pins.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, c, c++, cuda, toml]
