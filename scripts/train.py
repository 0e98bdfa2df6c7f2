"""`dlrm train`, as a script. It runs under torchrun too."""

import sys

from dlrm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
