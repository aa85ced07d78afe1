"""The entry point of the `flashmem` command, and of `python -m flashmem_tvm`."""

import sys
import warnings

from flashmem_tvm.errors import Error
from flashmem_tvm.support.faults import explaining_faults
from flashmem_tvm.support.notices import printed_as_notes
from flashmem_tvm.support.quick_start import hide_torch
from flashmem_tvm.support.signals import ending_on_signals


def main() -> None:
    if not sys.warnoptions:  # Those of our libraries are for whoever calls them, not for a user.
        warnings.simplefilter("ignore")
    try:
        with ending_on_signals(), explaining_faults("the command"), printed_as_notes():
            hide_torch()
            from flashmem_tvm.cli import app

            app(prog_name="flashmem")
    except Error as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
