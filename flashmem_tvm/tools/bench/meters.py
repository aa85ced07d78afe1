"""A process's memory and its GPU's energy, as the system and the driver count them."""

import ctypes
from pathlib import Path


class NvidiaCards:
    """All cards together, by the driver's management library. No other GPU reports these."""

    def __init__(self) -> None:
        self._library, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
        if self._library.nvmlInit_v2() or self._library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            raise OSError("NVIDIA's management library does not start")
        self._cards = [ctypes.c_void_p() for _ in range(count.value)]
        for number, card in enumerate(self._cards):
            self._library.nvmlDeviceGetHandleByIndex_v2(number, ctypes.byref(card))

    @staticmethod
    def behind(device_name: str) -> "NvidiaCards | None":
        """None unless the device is NVIDIA's, and its library is there."""
        try:
            return NvidiaCards() if "NVIDIA" in device_name else None
        except OSError:
            return None

    def used_bytes(self) -> int:
        used, total_free_used = 0, (ctypes.c_ulonglong * 3)()
        for card in self._cards:
            self._library.nvmlDeviceGetMemoryInfo(card, total_free_used)
            used += total_free_used[2]
        return used

    def millijoules(self) -> int | None:
        """Since the driver was loaded. The count moves only about ten times a second."""
        total, value = 0, ctypes.c_ulonglong()
        for card in self._cards:
            if self._library.nvmlDeviceGetTotalEnergyConsumption(card, ctypes.byref(value)):
                return None
            total += value.value
        return total


class MemoryMeter:
    """Peak memory above what is in use when it is made."""

    def __init__(self, pid: int, cards: NvidiaCards | None) -> None:
        self._process, self._cards = Path("/proc", str(pid)), cards
        self._device_before = self._device_peak = cards.used_bytes() if cards else 0
        (self._process / "clear_refs").write_text("5")  # Starts the peak of resident memory anew.
        self._host_before = self._status_bytes("VmRSS")

    def host_bytes(self) -> int:
        return self._status_bytes("VmHWM") - self._host_before

    def device_bytes(self) -> int | None:
        """The driver keeps no peak, so this is the most that any call has seen."""
        if self._cards is None:
            return None
        self._device_peak = max(self._device_peak, self._cards.used_bytes())
        return self._device_peak - self._device_before

    def _status_bytes(self, field: str) -> int:
        lines = (self._process / "status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
