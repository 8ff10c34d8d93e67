import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 256), nn.Linear(256, 10)
        self.norm = nn.LayerNorm(256)

    def forward(self, x):
        return self.head(self.norm(nn.functional.gelu(self.hidden(x))))


def train(precision, compiled):
    """Return the loss and the gradients of each step."""
    torch.manual_seed(0)
    model, steps = Net(), []
    if compiled:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(200):
        optimizer.zero_grad()
        inputs = torch.randn(32, 64)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
        loss.backward()
        steps.append((loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])))
        optimizer.step()
    return steps


def difference(eager, compiled):
    return ((compiled - eager).norm() / eager.norm()).item()


print(f"{'relative difference':<26}{'loss':>9}{'gradients':>11}")
for precision in ("float32", "bf16"):
    pairs = zip(train(precision, compiled=False), train(precision, compiled=True), strict=True)
    differences = torch.tensor([list(map(difference, *pair)) for pair in pairs])
    rows = {"first step": differences[0], "worst step": differences.amax(0)}
    for when, (loss, gradients) in rows.items():
        print(f"{precision + ', ' + when:<26}{loss:>9.1e}{gradients:>11.1e}")
