load("//tools:python.bzl", "py_library")

py_library(
    name = "pegasus",
    srcs = glob(["**/*.py"]),
    data = glob(["evaluation/report/report.*", "preflight/requirements.txt"]),
    visibility = ["//visibility:public"],
)
