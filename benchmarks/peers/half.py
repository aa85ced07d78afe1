"""FlashMem beside onnxruntime, ncnn and LiteRT in float16, with the GPU's matrix units hidden."""

from benchmarks.peers.comparing import RECORDS, Comparison

# Vulkan alone, since NVIDIA's OpenCL has no half arithmetic.
_FLAGS = f"{RECORDS} --api vulkan --weights fp16 --activations fp16 --arithmetic fp16"

if __name__ == "__main__":
    Comparison({"Vulkan": _FLAGS}, is_half=True).run(__doc__)
