workspace(name = "lockstep")

load("//third_party:conda.bzl", "conda_environment")
load("//third_party/wheel:wheel.bzl", "torch_wheel")

conda_environment(
    name = "cpu",
    build_template = "//third_party:cpu.BUILD.tpl",
    precompile = True,
    variable = "LOCKSTEP_CPU_ENV",
)

conda_environment(
    name = "cuda",
    build_template = "//third_party:cuda.BUILD.tpl",
    variable = "LOCKSTEP_CUDA_ENV",
)

torch_wheel(name = "wheel")

register_toolchains("@cpu//:toolchain")

# Bazel would download these three. The stubs forward to its native rules, so builds work offline.
local_repository(
    name = "bazel_skylib",
    path = "third_party/stubs/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "third_party/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/stubs/rules_python",
)
