"""FlashMem beside onnxruntime, ncnn and LiteRT: one GPU, the same models, float32."""

from benchmarks.peers.comparing import RECORDS, VULKAN, Comparison

if __name__ == "__main__":
    ways = {"Vulkan": f"{RECORDS} {VULKAN}", "OpenCL": RECORDS}
    Comparison(ways, is_half=False).run(__doc__)
