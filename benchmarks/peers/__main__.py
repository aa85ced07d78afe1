"""FlashMem beside onnxruntime, ncnn and LiteRT: one GPU, the same models, float32."""

from benchmarks.peers.comparing import RECORDS, Comparison

if __name__ == "__main__":
    ways = {"tuned": RECORDS, "untuned": "", "Vulkan": f"{RECORDS} --api vulkan"}
    Comparison(ways, is_half=False).run(__doc__)
