# Outside references that tests and benchmarks compare with. The product needs none of them.
channels: [conda-forge]
dependencies:
  - numpy
  - python=3.12
  - pytorch=2.10.0=cpu_mkl_*_103
  - safetensors
