# Formatters and linters.
channels: [conda-forge]
dependencies:
  - buf=1.66
  - buildifier=8.5
  - clang-tools=22.1
  - clang=22.1
  - mypy=1.20
  - python=3.12
  - ruff=0.16
  - shellcheck=0.11
