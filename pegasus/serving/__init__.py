"""The HTTP server of `pegasus serve`. Only `server.py` needs the extra `serve`."""
