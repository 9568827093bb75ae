"""A device whose true kernel times are known, on the injected clock."""

import torch
from jobs import delay
from torch import nn

from lightning_treeprof._collectors.gpu import devices

EVENT_NS = 1_300


class Simulated:
    """One in-order queue. An event is a one-item list holding the time at which the queue reaches it."""

    name = "Simulated GPU"

    def __init__(self, clock):
        self.clock, self.free_at, self.calls, self.on_queue, self.allocations = clock, 0, 0, True, 0

    def launch(self, ms):
        self.free_at = max(self.free_at, self.clock()) + round(ms * 1e6)

    def synchronize(self):
        self.clock.ns = max(self.clock.ns, self.free_at)

    def bind(self):
        self.calls += 1

    def on_timed_queue(self):
        self.calls += 1
        return self.on_queue

    def is_capturing(self):
        return False

    def stamp(self, event):
        self.calls += 1
        self.launch(EVENT_NS / 1e6)
        return [self.free_at]

    def reached(self, event):
        self.calls += 1
        return event[0] <= self.clock()

    def wait(self, event):
        self.clock.ns = max(self.clock.ns, event[0])

    def elapsed_ns(self, start, end):
        assert self.reached(end)
        return end[0] - start[0]

    def is_idle(self):
        return self.free_at <= self.clock()

    def spin(self, cycles):
        self.launch(cycles / 1.7e6)

    def allocated(self):
        return 1000 * self.allocations, self.allocations

    def peak_bytes(self):
        return None


def install(clock, monkeypatch):
    device = Simulated(clock)
    monkeypatch.setattr(devices, "locate", lambda _: [torch.device("xpu")])
    monkeypatch.setattr(devices, "open_device", lambda _: device)
    return device


class Layer(nn.Module):
    def __init__(self, gpu, host_ms, gpu_ms, then=None):
        super().__init__()
        self.gpu, self.host_ms, self.gpu_ms, self.then = gpu, host_ms, gpu_ms, then

    def forward(self, x):
        delay(self.host_ms)
        self.gpu.launch(self.gpu_ms)
        self.gpu.allocations += 1
        if self.then:
            self.then()
        return x
