filegroup(
    name = "test_inputs",
    srcs = ["pyproject.toml", "README.md"] + glob(["data/*", "docs/*", "examples/*.py", "ops/*", "params/*"]),
    visibility = ["//tests:__pkg__"],
)
