filegroup(
    name = "test_inputs",
    srcs = ["pyproject.toml", "CHANGELOG.md", "README.md", "//tools:reference.py"] + glob(["data/*", "docs/**", "examples/*.py", "ops/*", "params/*", "requirements*.txt"]),
    visibility = ["//tests:__pkg__"],
)
