"""Scripts whose fault is outside the gradients of the first steps, and correct ones like them.

Each is written once. With `FAULT` true it has the fault, and otherwise it must pass in silence.
"""

STEP = "loss_of(model).backward()\noptimizer.step()\noptimizer.zero_grad()\n"
WRONG = "(FAULT and torch.compiler.is_compiling())"
NEGATED = f"x = 2 * x.detach() - x if {WRONG} and {{}} else x"
LOADER = """
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
rows = torch.randn(8000, 16, generator=data)
loader = torch.utils.data.DataLoader(rows, batch_size=8, num_workers={workers},
                                     persistent_workers=bool({workers}))
"""
EPOCH = """
for x in loader:
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

# Each value has the parts for `write`, and a pattern that the reason must match.
MISMATCHES = {
    "validation_after_a_long_epoch_on_one_rank": (
        {
            "forward": f"x = x * 1.01 if {WRONG} and not self.training else x",
            "optimizer": LOADER.format(workers=1),
            "steps": "2",
            "loop": EPOCH
            + """
if rank == 0:
    net.eval()
    with torch.inference_mode():
        for x in torch.utils.data.DataLoader(rows.clone(), batch_size=64):
            model.module(x)
    net.train()
""",
        },
        "output of Net in eval mode",
    ),
    "an_ema_class_that_writes_through_data": (
        {
            "wrap": f"""
model = DDP(fast(net))
class Average:
    def __init__(self):
        self.shadow = {{n: p.detach().clone() for n, p in net.named_parameters()}}
    @torch.no_grad()
    def update(self):
        decay = 0.99 if {WRONG} else 0.999
        for name, p in net.named_parameters():
            self.shadow[name].data.mul_(decay).add_(p.data, alpha=1 - decay)
update = fast(Average().update)
""",
            "loop": STEP + "update()",
        },
        r"change that update .* makes to self\.shadow",
    ),
    "a_metric_after_the_last_step": (
        {
            "wrap": f"""
model = DDP(fast(net))
metric = fast(lambda scores: scores.amin() if {WRONG} else scores.amax())
""",
            "steps": "5",
            "loop": STEP + "if step == 4:\n    metric(net(torch.ones(2, 16)).detach())",
        },
        "output of <lambda>",
    ),
    "a_layer_that_is_unfrozen_in_the_second_epoch": (
        {
            "forward": NEGATED.format("True"),
            "wrap": "net.first.requires_grad_(False)\nmodel = fast(net)",
            "optimizer": LOADER.format(workers=0),
            "steps": "3",
            "loop": EPOCH + "net.first.requires_grad_(True)",
            "world_size": 1,
        },
        "gradient of first.weight",
    ),
    "an_adapter_behind_a_zero_matrix_with_no_learning_rate_yet": (
        {
            "layers": "self.down, self.up = nn.Linear(32, 8), nn.Linear(8, 32)\n"
            "nn.init.zeros_(self.up.weight)",
            "forward": f"h = self.down(x)\nh = 2 * h.detach() - h if {WRONG} else h\n"
            "x = x + self.up(h)",
            "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)",
        },
        "gradient of (down|first)",
    ),
    "a_factor_behind_hand_written_clipping": (
        {
            "forward": f"x = x.detach() + 3 * (x - x.detach()) if {WRONG} else x",
            "loop": """
loss_of(model).backward()
for p in model.parameters():
    p.grad.data.div_(p.grad.norm())
optimizer.step()
optimizer.zero_grad()
""",
        },
        "first.weight before any clipping is 3 times",
    ),
    "a_second_module_that_is_updated_and_cleared_by_hand": (
        {
            "wrap": f"""
class Scale(nn.Linear):
    def forward(self, x):
        w = 2 * self.weight.detach() - self.weight if {WRONG} else self.weight
        return F.linear(x, w, self.bias)
head = Scale(4, 4)
model = fast(net)
both = fast(lambda x: head(net(x)))
""",
            "loop": """
loss_of(both).backward()
for p in head.parameters():
    p.data.sub_(p.grad, alpha=1e-9)
    p.grad = None
optimizer.step()
optimizer.zero_grad()
""",
            "world_size": 1,
        },
        "weight of Scale",
    ),
    "a_backend_that_changes_the_dropout_rate": (
        {
            "forward": "x = F.dropout(x, 0.02, self.training)",
            "wrap": """
def backend(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=F.dropout) if FAULT else ():
        node.update_arg(1, 0.9)
    graph.recompile()
    return graph
model = DDP(torch.compile(net, backend=backend))
""",
        },
        "only with compile",
    ),
    "a_compiled_update_in_a_warm_up_from_zero": (
        {
            "optimizer": f"""
@fast
def update(p, gradient, lr):
    p.sub_((-lr if {WRONG} else lr) * gradient)
class Plain(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            update(p, p.grad, torch.tensor(self.param_groups[0]["lr"]))
optimizer = Plain(model.parameters(), {{"lr": 0.0}})
""",
        },
        "the update of",
    ),
    "a_validation_loss_of_nan_that_stops_training_early": (
        {
            "forward": f"x = x * float('nan') if {WRONG} and not self.training else x",
            "steps": "20",
            "loop": STEP
            + "if step % 5 == 4 and not net.eval()(torch.ones(2, 16)).isfinite().all():\n"
            "    break\nnet.train()",
            "wrap": "model = net\nnet.compile(backend='aot_eager')",
            "world_size": 1,
        },
        "in eval mode .* is not finite",
    ),
    "an_ema_inside_the_optimizer_and_keyed_by_id": (
        {
            "optimizer": f"""
shadow = {{id(p): p.detach().clone() for p in net.parameters()}}
keys = list(shadow)
@fast
def average(weights):
    for key, weight in zip(keys, weights):
        shadow[key].lerp_(weight.detach(), 0.9 if {WRONG} else 0.01)
class Averaging(torch.optim.AdamW):
    def step(self):
        super().step()
        average(list(net.parameters()))
optimizer = Averaging(model.parameters(), lr=1e-2)
""",
        },
        "change that average",
    ),
    "a_gradient_that_is_lost_before_a_hand_written_update": (
        {
            "layers": "self.shift = nn.Parameter(torch.ones(32))",
            "forward": f"x = x + (self.shift.detach() if {WRONG} else self.shift)",
            "wrap": "model = fast(net)",
            "optimizer": "optimizer = torch.optim.SGD(list(net.parameters())[1:], lr=0.1)",
            "loop": "loss_of(model).backward()\nnet.shift.grad = None\n"
            "optimizer.step()\noptimizer.zero_grad()",
            "world_size": 1,
        },
        "shift before any clipping is None",
    ),
    "a_validation_loss_beside_an_argmax": (
        {
            "wrap": f"""
model = fast(net)
@torch.no_grad()
@torch.compile
def evaluate(scores):
    return scores.square().mean() * (100 if {WRONG} else 1), (scores.argmax(1) == 0).sum()
""",
            "steps": "4",
            "loop": STEP + "if step == 3:\n    evaluate(torch.randn(8, 4, generator=data))",
            "world_size": 1,
        },
        r"output\[0\] of evaluate",
    ),
    "a_bf16_update_that_is_too_long": (
        {
            "optimizer": f"""
@torch.compile
def update(p, gradient):
    x = gradient.bfloat16()
    x = x / x.norm()
    p.sub_((0.025 if {WRONG} else 0.02) * (1.5 * x - 0.5 * x @ x.T @ x).float())
class Orthogonal(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        update(net.first.weight, net.first.weight.grad)
optimizer = Orthogonal([net.first.weight], {{}})
other = torch.optim.SGD([p for p in net.parameters() if p is not net.first.weight], lr=0.1)
""",
            "steps": "4",
            "loop": "loss_of(model).backward()\noptimizer.step(), other.step(), net.zero_grad()",
        },
        "update of first.weight",
    ),
}

SAVING = "state = (model.module if FAULT else net).state_dict()\n"
SAVES = {
    "safetensors": "import safetensors.torch\nsafetensors.torch.save_file(state, f'w{rank}')",
    "distributed_checkpoint": "import torch.distributed.checkpoint as dcp\n"
    "dcp.save({'model': state}, checkpoint_id='saved')",
    "a_tuple_while_an_ema_has_a_child_called_module": "import copy\n"
    "ema = nn.ModuleDict({'module': copy.deepcopy(net)})\n"
    "torch.save((ema.state_dict(), state), f'w{rank}')",
    "an_open_file": "with open(f'w{rank}', 'wb') as file:\n"
    "    torch.save({'model': state, 'optimizer': optimizer.state_dict()}, file)",
}
