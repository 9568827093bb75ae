"""The most that a device can do in a second."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..._options import Options

_TYPES = (("float64",), ("float32",), ("tf32",), ("float16", "bfloat16"), ("float8", "int8"))
# From NVIDIA's data sheets, without sparsity: TFLOP/s for each of those types, then TB/s of memory.
_DEVICES: dict[str, tuple[float | None, ...]] = {
    "B200": (37, 75, 1100, 2250, 4500, 7.7),
    "H200": (67, 67, 494.7, 989.4, 1978.9, 4.8),
    "H200 NVL": (60, 60, 417.5, 835.5, 1670.5, 4.8),
    "H100 80GB HBM3": (67, 67, 494.7, 989.4, 1978.9, 3.35),
    "H100 NVL": (60, 60, 417.5, 835.5, 1670.5, 3.9),
    "H100 PCIe": (51, 51, 378, 756, 1513, 2.0),
    "A100-SXM4-80GB": (19.5, 19.5, 156, 312, 624, 2.039),
    "A100-SXM4-40GB": (19.5, 19.5, 156, 312, 624, 1.555),
    "A100 80GB PCIe": (19.5, 19.5, 156, 312, 624, 1.935),
    "A100-PCIE-40GB": (19.5, 19.5, 156, 312, 624, 1.555),
    "L40S": (None, 91.6, 183, 362, 733, 0.864),
    "L40": (None, 90.5, 90.5, 181, 362, 0.864),
    "L4": (None, 30.3, 60, 121, 242, 0.3),
    "A40": (None, 37.4, 74.8, 149.7, 299.3, 0.696),
    "A10": (None, 31.2, 62.5, 125, 250, 0.6),
    "RTX A6000": (None, 38.7, 77.4, 154.8, 309.7, 0.768),
    "GeForce RTX 5090": (None, 104.8, 104.8, 209.5, 838, 1.792),
    "GeForce RTX 4090": (None, 82.6, 82.6, 165.2, 660.6, 1.008),
    "GeForce RTX 3090": (None, 35.6, 35.6, 71, 284, 0.936),
    "T4": (None, 8.1, 8.1, 65, 130, 0.32),
    "V100-SXM2-16GB": (7.8, 15.7, 15.7, 125, None, 0.9),
    "V100-SXM2-32GB": (7.8, 15.7, 15.7, 125, None, 0.9),
}


class Peaks(NamedTuple):
    by_type: Mapping[str, float]
    stated_flops: float | None
    bytes_per_s: float | None

    def flops_per_s(self, type: str) -> float | None:
        return self.stated_flops or self.by_type.get(type)


def peaks_of(device: torch.device, options: Options) -> Peaks:
    """What the user states comes first. A name must match whole: a slice of a GPU has a longer one."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    *rates, bandwidth = _DEVICES.get(name.removeprefix("NVIDIA ").removeprefix("Tesla "), (None,))
    by_type = {
        type: rate * 1e12 for types, rate in zip(_TYPES, rates, strict=False) if rate for type in types
    }
    return Peaks(
        by_type, options.peak_flops_per_s, options.peak_bytes_per_s or (bandwidth and bandwidth * 1e12)
    )
