# The compiler, Bazel and every library of the CPU build. They share one Abseil and one Protobuf.
channels: [conda-forge]
dependencies:
  - bazel=7.7.1
  - cli11=2.7
  - gmock=1.17
  - grpcurl=1.9
  - gtest=1.17
  - gxx_linux-64=14.4
  - libabseil=20260107
  - libgrpc=1.78
  - libprotobuf=6.33.5
  - libtorch=2.10.0=cpu_mkl_*_103
  - mold
  - nlohmann_json=3.12
  - pkg-config
  - yaml-cpp=0.8
  - zlib=1.3
