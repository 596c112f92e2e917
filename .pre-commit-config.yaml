# The hooks run the tools of the active environment. Install them with the `lint` extra.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: unsupported
        types: [python]
      - id: lint-imports
        name: lint-imports
        entry: lint-imports
        language: unsupported
        files: ^(olsformula/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: mypy
        language: unsupported
        files: ^(olsformula/|pyproject\.toml$)
        pass_filenames: false
