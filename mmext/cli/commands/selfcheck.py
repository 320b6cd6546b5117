"""``mmext selfcheck``."""

import argparse

from mmext import apis
from mmext.utils import UserError

from .. import flags

SUMMARY = "check every operator against its reference"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_device(parser)


def run(args: argparse.Namespace) -> None:
    result = apis.selfcheck(args.device)
    print(result)
    if not result.passed:
        raise UserError("An operator gave wrong results. Please report it with the table above.")
