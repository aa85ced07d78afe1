"""FlashMem beside onnxruntime, ncnn and LiteRT in float16, with the GPU's matrix units hidden."""

from benchmarks.peers.comparing import HALF, RECORDS, Comparison

if __name__ == "__main__":
    Comparison({"Vulkan": f"{RECORDS} {HALF}"}, is_half=True).run(__doc__)
