"""Which of the checkout's files an installed package must hold."""

import hashlib

AUTOLOAD = ("mmext-autoload.pth", "_mmext_autoload.py")
# Where each folder of the checkout lands in site-packages.
SHIPPED = {"mmext": "mmext", "csrc": "mmext/csrc", "configs": "mmext/.mim/configs"}


def not_shipped(checkout, site):
    """The checkout's files that site-packages, or an unpacked wheel, lacks or has otherwise."""
    names = [
        f"{source}/{name}"
        for source, target in SHIPPED.items()
        for name, _ in digests(checkout / source).items() - digests(site / target).items()
    ]
    return sorted([*names, *(name for name in AUTOLOAD if not (site / name).is_file())])


def digests(folder):
    """Of each file under the folder, by its relative path. Python writes bytecode as it pleases."""
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
