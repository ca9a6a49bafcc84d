# What the GPU worker links in place of the CPU libtorch. Also the compiler of its kernels.
channels: [conda-forge]
dependencies:
  - cuda-crt-dev_linux-64
  - cuda-cudart-dev
  - cuda-nvcc-impl
  - cuda-version=13.0
  - libabseil=20260107
  - libcublas-dev
  - libcudnn=9.20
  - libcusolver-dev
  - libcusparse-dev
  - libprotobuf=6.33.5
  - libtorch=2.10.0=cuda130_mkl_*_303
  - nccl=2.29
