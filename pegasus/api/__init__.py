"""The verbs as functions. Python calls them directly, and `bin` calls them with its flags."""
