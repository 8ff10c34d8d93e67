import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(64, 256), nn.Linear(256, 10)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return self.head(self.dropout(nn.functional.gelu(self.hidden(x))))


def report(label, seed):
    torch.manual_seed(seed)
    loss = nn.functional.cross_entropy(model(inputs), labels)
    print(f"{label:<34} loss {loss.item():.6f}")


torch.manual_seed(0)
model, inputs, labels = Net(), torch.randn(32, 64), torch.randint(10, (32,))
report("eager, seed 1", seed=1)
report("eager, seed 2", seed=2)

model.compile()
report("compiled, seed 1", seed=1)

torch.compiler.reset()  # The setting below only affects code that is compiled after it.
torch._inductor.config.fallback_random = True
report("compiled, seed 1, fallback_random", seed=1)
