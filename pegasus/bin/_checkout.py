"""A verb that is run as a file imports this, so that the checkout need not be installed."""

import os
import sys

sys.path.insert(0, os.path.abspath(f"{__file__}/../../.."))
