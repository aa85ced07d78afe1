"""Export benchmark models to ONNX, with inputs and onnxruntime's outputs for them."""

import argparse
import time
from pathlib import Path

from benchmarks.models import MODELS, export, export_decoder
from flashmem_tvm.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--tiny", action="store_true", help="the small size that the tests use")
    sizes.add_argument("--pretrained", action="store_true", help="download published weights")
    parser.add_argument("--dynamo", action="store_true", help="use the torch.export-based exporter")
    parser.add_argument("--no-expected", action="store_true", help="do not run onnxruntime")
    parser.add_argument("--cache", action="store_true", help="add past and present tensors")
    parser.add_argument("--open-batch", action="store_true", help="leave the batch to --shape")
    parser.add_argument("--open-sizes", action="store_true", help="leave lengths to --shape")
    args = parser.parse_args()
    for name in args.names:
        start = time.perf_counter()
        try:
            size = {"tiny": args.tiny, "pretrained": args.pretrained}
            if args.cache:
                path = export_decoder(name, args.out, **size)
            else:
                how = {
                    "dynamo": args.dynamo,
                    "open_batch": args.open_batch,
                    "open_sizes": args.open_sizes,
                }
                path = export(name, args.out, expected=not args.no_expected, **how, **size)
        except Error as error:
            parser.exit(1, f"error: {error}\n")
        print(f"{path} ({time.perf_counter() - start:.0f} s)")


if __name__ == "__main__":
    main()
