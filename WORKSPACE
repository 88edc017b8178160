workspace(name = "pegasus")

load("//tools:environment.bzl", "python_environment")

python_environment(
    name = "python_environment",
    chooser = "//pegasus:backend/tpu_chips.py",
    test_requirements = "//tools:requirements-test.txt",
)
