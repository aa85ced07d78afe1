"""Rewrites docs/performance.md and its charts from benchmarks/results."""

from benchmarks.publish.charts import CHARTS, draw
from benchmarks.publish.page import PAGE, filled, read_results
from flashmem_tvm.support.atomic import atomic_write


def main() -> None:
    results = read_results()
    files = {PAGE: filled(PAGE.read_text(), results).encode()}
    files |= {PAGE.with_name(f"{n}.svg"): draw(n, results[n]) for n in CHARTS if n in results}
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content)
        print(path)


if __name__ == "__main__":
    main()
