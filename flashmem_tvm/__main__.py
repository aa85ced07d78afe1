"""The entry point of the `flashmem` command, and of `python -m flashmem_tvm`."""

import sys

from flashmem_tvm.errors import Error
from flashmem_tvm.support.notices import printed_as_notes
from flashmem_tvm.support.quick_start import hide_torch


def main() -> None:
    try:
        hide_torch()
        from flashmem_tvm.cli import app

        with printed_as_notes():
            app(prog_name="flashmem")
    except Error as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
