load("//tools:python.bzl", "py_library", "py_test")

py_library(
    name = "support",
    srcs = [
        "conftest.py",
        "distributed.py",
        "faults.py",
        "mock_gcs.py",
        "mock_hub.py",
        "serving/client.py",
        "support.py",
    ] + glob(["**/__init__.py", "*/conftest.py"]),
    data = glob(["reference/*", "cases/**", "formats/**", "published/**", "without_*/*.py"]) + ["//:test_inputs"],
    deps = ["//pegasus/bin"],
)

# Not those in slow/ and peers/, which need a whole checkout and have targets in the Makefile.
[
    py_test(
        name = test.rpartition("/")[2].removesuffix(".py"),
        timeout = "eternal",
        srcs = [test],
        deps = [":support"],
    )
    for test in glob(
        ["**/test_*.py"],
        exclude = [
            "peers/*",
            "slow/*",
        ],
    )
]
