"""``mmext benchmark`` beside one peer that is installed in this environment."""

import argparse
import sys

from mmext.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["mmcv", "torchvision"])
    parser.add_argument("word", nargs="*", help="picks workloads by name")
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    peer = ["--no-local-peers", "--peer", f"{args.peer}={sys.executable}"]
    sys.exit(main(["benchmark", *args.word, *peer, "--threads", args.threads]))
