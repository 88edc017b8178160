workspace(name = "pegasus")

load("//tools:environment.bzl", "python_environment")

python_environment(
    name = "python_environment",
    requirements = [
        "//:requirements.txt",
        "//tools:requirements-test.txt",
    ],
)
