"""Train abstractive summarizers. docs/api.md lists the public names."""
