# Makes this directory a package, so that its rules can be loaded.
