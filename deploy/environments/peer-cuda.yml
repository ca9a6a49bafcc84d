# The PyTorch that `./dev bench --device cuda` compares with.
channels: [conda-forge]
dependencies:
  - cuda-version=13.0
  - numpy
  - python=3.12
  - pytorch=2.10.0=cuda130_mkl_*_303
