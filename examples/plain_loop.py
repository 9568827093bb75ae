"""Profile a loop that has no Lightning in it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_treeprof as tp

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(12_800, 256), torch.randint(10, (12_800,))), batch_size=256)

with tp.profile(model, dirpath="runs/plain") as prof:
    for inputs, labels in tp.iter(loader, "data"):
        logits = model(inputs.to(device))
        with tp.region("loss"):
            loss = F.cross_entropy(logits, labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        prof.step(samples=len(inputs))

prof.display()
