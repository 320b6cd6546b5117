"""Once imported, yapf lays out each text once. A runner asks for its config's three times or more.

MMEngine takes the function by name, so this must be imported first.
"""

import functools

from yapf.yapflib import yapf_api

_format_code = yapf_api.FormatCode


@functools.cache
def _format_once(text, style, options):
    return _format_code(text, style_config=dict(style), **dict(options))


def _format(text, style_config, **options):
    return _format_once(text, tuple(style_config.items()), tuple(options.items()))


yapf_api.FormatCode = _format
