# The compiler, Bazel and every library of the CPU build. They share one Abseil and one Protobuf.
channels: [conda-forge]
dependencies:
  - bazel=7.7.1
  - cli11=2.7
  - cpp-httplib=0.43
  - gmock=1.17
  - grpcurl=1.9
  - gtest=1.17
  - gxx_linux-64=14.4
  - libabseil=20260107
  - libboost-devel=1.88
  - libcurl=8
  - libgrpc=1.78
  - libhwy=1.4
  - libparquet=24
  - libprotobuf=6.33.5
  - libsqlite=3
  - libtorch=2.10.0=cpu_mkl_*_103
  - libutf8proc=2.11
  - mold
  - nlohmann_json=3.12
  - openssl=3
  - pcre2=10.47
  - prometheus-cpp=1.3
  - yaml-cpp=0.8
  - zlib=1.3
  - zstd=1.5
