"""`dlrm predict`, as a script. It runs under torchrun too."""

import sys

from dlrm.cli import main

if __name__ == "__main__":
    main(["predict", *sys.argv[1:]])
