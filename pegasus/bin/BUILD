load("//tools:python.bzl", "py_binary", "py_library")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "bin",
    srcs = glob(["*.py"]),
    deps = ["//pegasus"],
)

# One target for each verb.
[
    py_binary(
        name = program.removesuffix(".py"),
        srcs = [program],
        deps = [":bin"],
    )
    for program in glob(
        ["*.py"],
        exclude = ["_*.py"],
    )
]
