load("//tools:python.bzl", "py_library", "py_test")

py_library(
    name = "support",
    srcs = [
        "__init__.py",
        "conftest.py",
        "faults.py",
        "mock_gcs.py",
        "support.py",
    ],
    data = glob(["reference/*", "formats/**"]) + ["//:test_inputs"],
    deps = ["//pegasus/bin"],
)

# Not those in slow/, which need a whole checkout and run under `make test-slow`.
[
    py_test(
        name = test.removesuffix(".py"),
        timeout = "eternal",
        srcs = [test],
        deps = [":support"],
    )
    for test in glob(["test_*.py"])
]
