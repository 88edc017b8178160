"""The kinds of file. Each yields pairs of texts, or says which record is bad and why."""
