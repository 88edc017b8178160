load("//tools:python.bzl", "py_library")

py_library(
    name = "pegasus",
    srcs = glob(["**/*.py"]),
    data = glob(["evaluation/report/*.html", "evaluation/report/report.css", "evaluation/report/report.js", "export/card.md", "preflight/requirements.txt"]),
    visibility = ["//visibility:public"],
)
