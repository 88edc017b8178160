# Makes this directory a package, so that its rules can be loaded.

exports_files(["reference.py"])
