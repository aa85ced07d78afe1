"""The docs say what the results say."""

from benchmarks.publish.page import PAGE, filled, read_results
from benchmarks.publish.peers import peers


def test_the_performance_page_has_every_result_as_it_is_now():
    page, results = PAGE.read_text(), read_results()
    assert all(f"<!-- {name} -->" in page for name in results)
    assert page == filled(page, results), "run `python -m benchmarks.publish`"


def test_one_package_of_ours_meets_each_peers_best_setting_for_each_cell():
    def figures(cold_ms, resident_ms):
        return {"description": "an engine", "cold_cached_ms": cold_ms, "resident_ms": resident_ms}

    engines = {
        "FlashMem": {"OpenCL": figures(100, 30)},
        "one": {"a": figures(400, 90), "b": figures(900, 60), "c": {"failure": "wrong"}},
        "two": {"a": figures(300, 120)},
    }
    engines["FlashMem"]["Vulkan"] = figures(75, 20) | {"cached_samples_ms": [80, 75, 60]}
    model = {"budget_bytes": 1 << 20, "floor_ms": 25, "engines": engines}
    model["used_read_samples_ms"] = [30]
    text = peers({"device": "a GPU", "counts_device_memory": True, "models": {"m": model}})
    assert "| Cold cached, ms | 100 | 75 (60 to 80) | 400 | 300 | 3.0, 4.0 |" in text
    assert "| Resident, ms | 30 | 20 | 60 | 120 | 2.0, 3.0 |" in text
    assert "one with the setting `c` failed" in text
    assert "Energy" not in text
