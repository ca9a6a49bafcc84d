"""Tests of 16-bit arithmetic, whose rounding depends on the vector instructions in use."""

_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}

def test_also_with_avx2(name, size, srcs, deps, avx2_filter = "*"):
    """A cc_test, and NAME_avx2, in which the libraries may use no more than AVX2.

    Args:
      name: Of the usual test.
      size: As for cc_test.
      srcs: As for cc_test. They are compiled once.
      deps: As for cc_test.
      avx2_filter: The cases that run again, as for --gtest_filter.
    """
    native.cc_library(name = name + "_cases", testonly = True, srcs = srcs, deps = deps, alwayslink = True)
    native.cc_test(name = name, size = size, deps = [name + "_cases"])
    native.cc_test(
        name = name + "_avx2",
        size = size,
        args = ["--gtest_filter=" + avx2_filter],
        env = _AVX2,
        deps = [name + "_cases"],
    )
