# Formatters and linters.
channels: [conda-forge]
dependencies:
  - buf
  - buildifier
  - clang-tools=22
  - clang=22
  - mypy
  - python=3.12
  - ruff
  - shellcheck
