filegroup(
    name = "test_inputs",
    srcs = ["pyproject.toml", "README.md"] + glob(["data/*", "docs/*", "params/*"]),
    visibility = ["//tests:__pkg__"],
)
