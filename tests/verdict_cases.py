"""Faulty scripts with what `check` must say of each, and correct ones that resemble them.

test_script_verdicts.py asserts each, and benchmarks/verdicts.py counts them.
"""

import re
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from user_scripts import write

SAMPLES = Path(__file__).with_name("cases")


@dataclass(frozen=True)
class Case:
    script: str | dict  # A sample's name, or parts for `write`.
    verdict: str = "pass"
    cause: str = ""  # A pattern that the reason, the fix and the warnings must match.
    warnings: tuple = ()
    steps: int | None = None

    def run(self, check, folder):
        sample = isinstance(self.script, str)
        path = SAMPLES / f"{self.script}.py" if sample else write(folder, **self.script)
        with chdir(folder):
            return check(path, steps=self.steps, find_cause=bool(self.cause))

    def is_reported(self, result):
        return (result.verdict, tuple(w.kind for w in result.warnings)) == (
            self.verdict,
            self.warnings,
        )

    def is_named(self, result):
        texts = [
            result.reason,
            result.fix or "",
            *(f"{w.message} {w.fix}" for w in result.warnings),
        ]
        texts += [result.cause.part] if result.cause else []
        return bool(re.search(self.cause, " ".join(texts), re.S))


def warns(script, kind, cause):
    return Case(script, "pass", cause, (kind,))


STEP = "loss_of(model).backward()\noptimizer.step()\nnet.zero_grad()\n"
COMPILED = "if torch.compiler.is_compiling():\n    "
BF16 = "with torch.autocast('cpu'):\n    loss = loss_of(model)\nloss.backward()\n"
BF16 += "optimizer.step()\nnet.zero_grad()"
FSDP2 = "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(fast(net))\n"
BLOCKS = {
    "layers": "self.blocks = nn.ModuleList(Block(index) for index in range(12))",
    "forward": "for block in self.blocks:\n    x = block(x)",
    "wrap": "for block in net.blocks:\n    block.compile(backend='aot_eager')\nmodel = DDP(net)",
}
BLOCK = """
torch.manual_seed(0)
class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.linear = index, nn.Linear(32, 32)
    def forward(self, x):
        return x + self.linear(x).tanh() / ({})
"""
ODD_ONE = """
torch.manual_seed(0)
class Odd(nn.Module):
    def forward(self, x):
        return {} if torch.compiler.is_compiling() else x
"""
WITH_ODD = {
    "layers": "self.inner = nn.Sequential(nn.Linear(32, 32), Odd(), nn.Linear(32, 32))",
    "forward": "x = self.inner(x)",
}
REGION = {
    "layers": "self.router = nn.Linear(32, 32)",
    "forward": "with torch.autocast('cpu', enabled=False):\n    x = self.router(x.float())",
    "loop": BF16,
}
VOCABULARY = {
    "layers": "self.table, self.head = nn.Embedding(500, 32), nn.Linear(32, 500)",
    "forward": "x = x + self.head(self.table((x[:, 0] > 0).long()))[:, :32]",
    "wrap": "net.first, net.last = fast(net.first), fast(net.last)\nmodel = DDP(net)",
}
SAME_DATA = "data.manual_seed(0)\n"
SAVED = "torch.save({}, f'saved{{rank}}.pt')\nsaved = torch.load(f'saved{{rank}}.pt')\n"
OF_DDP = SAVED.format("{'model': DDP(Net()).state_dict()}") + "saved = saved['model']\n"
WRAP = "\nmodel = DDP(fast(net))"
SHADOW = "shadow = {n: p.detach().clone() for n, p in net.named_parameters()}" + WRAP
FOLLOW = """for name, p in {}.named_parameters():
    if name in shadow:
        shadow[name].lerp_(p.detach(), 0.1)
"""
ON_META = "with torch.device('meta'):\n    net = Net()\nnet.to_empty(device='cpu')\n"
WIDE = {
    "layers": "self.wide = nn.Sequential(nn.Linear(32, 600), nn.Linear(600, 600), "
    "nn.Linear(600, 600), nn.Linear(600, 32))",
    "wrap": "model = DDP(fast(net), bucket_cap_mb=1)",
}
# A backend that is wrong for the pieces of a split graph, and only for those.
WRONG_PIECES = """
def backend(graph, inputs):
    whole = sum('linear' in str(node.target) for node in graph.graph.nodes) == 6
    scale = lambda t: t if whole else 1.5 * t
    return lambda *args: torch.utils._pytree.tree_map_only(torch.Tensor, scale, graph(*args))
model = DDP(torch.compile(net, backend=backend), bucket_cap_mb=1)
"""
# Dynamo runs the operator, and AOTAutograd traces what is registered for it.
WRONG_WHEN_TRACED = """
torch.manual_seed(0)
@torch.compiler.allow_in_graph
def act(x):
    return x.tanh() if type(x) is torch.Tensor else x.sigmoid()
"""
WRONG_LOWERING = """
torch.manual_seed(0)
from torch._inductor.lowering import lowerings
torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
lowerings[torch.ops.aten.sinh.default] = lowerings[torch.ops.aten.cosh.default]
class Odd(nn.Module):
    def forward(self, x):
        return x.sinh()
"""
HOOK = "net.last.register_forward_pre_hook(lambda module, args: 2 * args[0])\n"
SKIPS = "if step == 1 and {}:\n    continue\n" + STEP
SUMS = "if step == 2:\n    dist.all_reduce(torch.ones(2))\n"

FAULTS = {
    # Compile gives up.
    "warmup_gate": Case(
        "warmup_gate", "not_compiled", r"recompile_limit=8.*seen.*warmup_gate.py:\d"
    ),
    "a_guard_for_each_block": Case(
        BLOCKS | {"seed": BLOCK.format("self.index + 1")},
        "not_compiled",
        r"step 1, forward hit recompile_limit=8.*index.*train.py:\d",
    ),
    "a_new_size_every_other_step": Case(
        {
            "data": "x = x.repeat(1 + (step + 1) // 2, 1)",
            "wrap": "model = DDP(fast(net, dynamic=False))",
        },
        "not_compiled",
        r"step 16, forward hit recompile_limit=8.*size mismatch",
    ),
    "eager_after_the_first_step": Case(
        {"loop": STEP + "torch.compiler.set_stance('force_eager')"}, "not_compiled", "from step 2"
    ),
    "compiled_metric": Case("compiled_metric", "not_compiled", "does not go through them"),
    # Low precision.
    "bf16_two_percent": Case("bf16_two_percent", "mismatch", r"is 1\.0[12]\d* times"),
    "bf16_two_percent_in_one_layer": Case(
        WITH_ODD | {"seed": ODD_ONE.format("x + 0.02 * (x.float() - x.detach())"), "loop": BF16},
        "mismatch",
        r"is 1\.0[12]\d* times.*differs from eager in inner\.1 ",
    ),
    "bf16_noise_of_four_percent": Case(
        {
            "backend": "inductor",
            "forward": COMPILED
            + "x = x + 0.06 * (x.float() - x.detach()) * torch.arange(32).sin()",
            "loop": BF16,
        },
        "mismatch",
        r"gradient first differs from eager in the model's own forward",
    ),
    "a_float32_region": Case(REGION, "mismatch", "backward_pass_autocast = 'off'"),
    # Where, and in which part.
    "one_bad_block": Case(
        "one_bad_block",
        "mismatch",
        r"gradient of blocks\.3\.mlp.*differs from eager in blocks\.3\.mlp "
        r"\(\S*one_bad_block.py:\d+\).*"
        r"passes with @torch.compiler.disable on the forward of blocks\.3\.mlp.*Dynamo",
    ),
    "a_wrong_output": Case(
        WITH_ODD | {"seed": ODD_ONE.format("x + 0.01")},
        "mismatch",
        r"output first differs from eager in inner\.1 ",
    ),
    "forward_only": Case("forward_only", "mismatch", "the loss"),
    "wrong_in_aot_autograd": Case(
        {"seed": WRONG_WHEN_TRACED, "forward": "x = act(x)"},
        "mismatch",
        r'passes with backend="eager".*AOTAutograd',
    ),
    "wrong_in_inductor": Case(
        WITH_ODD | {"seed": WRONG_LOWERING, "backend": "inductor"},
        "mismatch",
        r"differs from eager in inner\.1 .*Inductor",
    ),
    "wrong_in_a_split_graph": Case(
        WIDE | {"forward": "x = self.wide(x)", "wrap": WRONG_PIECES},
        "mismatch",
        "optimize_ddp = False.*DDPOptimizer",
    ),
    "stochastic_depth": Case("stochastic_depth", "error", "optimize_ddp = False.*DDPOptimizer"),
    "activation_penalty": Case(
        "activation_penalty",
        "mismatch",
        r"hook at \S*activation_penalty.py:\d+ was added to hidden",
    ),
    "a_late_pre_hook": Case(
        {"loop": STEP + "if step == 0:\n    " + HOOK}, "mismatch", "hook .* was added to last"
    ),
    "zero_inner_module": Case("zero_inner_module", "mismatch", "wrapper"),
    # Ranks that part, and scripts that end.
    "sparse_labels": Case(
        "sparse_labels",
        "error",
        r"out of step.*preamble.*Rank 0 was at \S*labels.py:\d+.*Rank 1 was at \S*labels.py:\d+",
        steps=40,
    ),
    "one_rank_runs_out_of_batches": Case(
        {"steps": "1 + rank"}, "error", r"out of step.*Rank 0 had finished.*Rank 1 was at train.py"
    ),
    "uninitialised_weights": Case(
        {"wrap": ON_META + "net.first.reset_parameters()" + WRAP},
        "inconclusive",
        r"Nothing initialised last\.weight, last\.bias after to_empty",
    ),
    # Warnings.
    "one_tiny_layer": warns("one_tiny_layer", "little_compiled", r"0\.1%"),
    "only_the_head_is_compiled": warns(
        {"wrap": "net.last = fast(net.last)\nmodel = DDP(net)"}, "little_compiled", r"19\.5%"
    ),
    "nan_loss": warns("nan_loss", "loss_not_finite", "nan at step 1"),
    "an_infinite_loss_on_one_rank": warns(
        {
            "loop": STEP.replace(
                "loss_of(model)",
                "(loss_of(model) + 1 / torch.tensor(step - rank * 1.0 + 1 - rank))",
            )
        },
        "loss_not_finite",
        "inf at step 2 on rank 1",
    ),
    "tabular_loader": warns("tabular_loader", "same_batches", "sampler"),
    "same_batches_under_dropout": warns(
        {"wrap": SAME_DATA + "torch.manual_seed(rank)" + WRAP, "forward": "x = F.dropout(x)"},
        "same_batches",
        "ranks 0 and 1",
    ),
    "same_batches_under_fsdp2": warns({"wrap": SAME_DATA + FSDP2}, "same_batches", "ranks 0 and 1"),
    "baseline_first": warns("baseline_first", "never_updated", r"0\.weight.*reshard"),
    "a_forgotten_layer": warns(
        {"optimizer": "optimizer = torch.optim.AdamW(net.first.parameters())"},
        "never_updated",
        r"last\.weight, last\.bias",
    ),
    "a_forgotten_module": warns(
        {
            "wrap": "body, head = DDP(fast(net)), DDP(nn.Linear(4, 4))\n"
            "model = lambda x: head(body(x))",
            "optimizer": "optimizer = torch.optim.AdamW(body.parameters())",
        },
        "never_updated",
        "weight of Linear",
    ),
    "finetune": warns("finetune", "prefix_in_load", r"4 parameters.*_orig_mod\..*finetune.py"),
    "a_load_into_the_wrapper": warns(
        {"wrap": WRAP + "\nmodel.module.load_state_dict(Net().state_dict(), strict=False)"},
        "prefix_in_load",
        r"_orig_mod\.",
    ),
    "a_load_of_the_keys_that_match": warns(
        {
            "wrap": OF_DDP + "own = net.state_dict()\n"
            "net.load_state_dict(own | {k: v for k, v in saved.items() if k in own})" + WRAP
        },
        "prefix_in_load",
        r"4 parameters.*prefix module\.",
    ),
    "a_load_before_a_cast": warns(
        {
            "wrap": OF_DDP
            + "net.load_state_dict(saved, strict=False)\nnet.double().float()\n"
            + FSDP2
        },
        "prefix_in_load",
        r"prefix module\.",
    ),
    "only_the_head_of_a_frozen_model_is_compiled": warns(
        {"wrap": "net.first.requires_grad_(False)\nnet.last = fast(net.last)\nmodel = DDP(net)"},
        "little_compiled",
        r"19\.5%",
    ),
    "a_forgotten_temperature": warns(
        {
            "wrap": "inner, scale = DDP(fast(net)), nn.Parameter(torch.ones(()))\n"
            "model = lambda x: scale * inner(x)",
            "optimizer": "optimizer = torch.optim.AdamW(net.parameters())",
        },
        "never_updated",
        "in no module",
    ),
    "averaged_weights": warns("averaged_weights", "prefix_in_copy", r"4 parameters.*_orig_mod\."),
    "shadow_weights": warns(
        {"wrap": SHADOW, "loop": STEP + FOLLOW.format("model")},
        "prefix_in_copy",
        r"module\._orig_mod\.",
    ),
}

CORRECT = {
    "own_stance": Case("own_stance"),
    "a_stance_as_a_context": Case(
        {
            "loop": "with torch.compiler.set_stance('default'):\n    loss_of(model).backward()\n"
            "optimizer.step()\nnet.zero_grad()"
        }
    ),
    "resume_ckpt": Case("resume_ckpt"),
    "traced_and_exported_first": Case(
        {
            "wrap": "x = torch.ones(2, 16)\ntorch.jit.trace(net, x)\n"
            "torch.export.export(net, (x,))\n"
            "torch.func.grad(lambda x: net(x).sum())(x)" + WRAP
        }
    ),
    "uneven_batches_under_join": Case(
        {
            "steps": "1",
            "loop": "with model.join():\n    for _ in range(2 + 5 * rank):\n"
            + "".join(f"        {line}\n" for line in STEP.splitlines()),
        }
    ),
    "a_head_for_each_task": Case(
        {
            "layers": "self.heads = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))",
            "forward": "x = self.heads[self.task](x)",
            "data": "net.task = (step + rank) % 4",
            "wrap": "model = DDP(fast(net, dynamic=False), find_unused_parameters=True)",
        }
    ),
    "each_rank_takes_its_rows_of_one_output": Case(
        {
            "forward": "x = F.dropout(x)",
            "wrap": SAME_DATA + WRAP,
            "loop": "model(torch.randn(8, 16, generator=data))[rank::2].sum().backward()\n"
            "optimizer.step()\nnet.zero_grad()",
        }
    ),
    "recompiles_that_settle": Case(
        {"data": "x = x.repeat(1 + step % 4, 1)", "wrap": "model = DDP(fast(net, dynamic=False))"}
    ),
    "one_rank_recompiles": Case({"data": "x = x.repeat(1 + step * rank, 1)"}),
    "twelve_equal_blocks": Case(BLOCKS | {"seed": BLOCK.format(4)}),
    "a_metric_that_hits_the_limit": Case(
        {"loop": STEP + "fast(lambda x: x.sum(), dynamic=False)(torch.ones(step + 2))"}
    ),
    "every_third_step_is_eager": Case(
        {
            "loop": "torch.compiler.set_stance('force_eager' if step % 3 == 2 else 'default')\n"
            + STEP
        }
    ),
    "bf16_with_clipping": Case(
        {
            "backend": "inductor",
            "loop": BF16.replace(
                "optimizer.step", "nn.utils.clip_grad_norm_(net.parameters(), 0.1)\noptimizer.step"
            ),
        }
    ),
    "bf16_weights": Case(
        {"backend": "inductor", "wrap": "net.bfloat16()" + WRAP, "data": "x = x.bfloat16()"}
    ),
    "a_float32_region_with_the_setting": Case(
        REGION | {"wrap": "torch._functorch.config.backward_pass_autocast = 'off'" + WRAP}
    ),
    "a_float32_region_with_no_matmul": Case(
        REGION | {"layers": "", "forward": REGION["forward"].replace("self.router", "F.softplus")}
    ),
    "a_split_graph": Case(WIDE | {"forward": "x = self.wide(x)"}),
    "a_hook_from_the_start": Case({"wrap": HOOK + WRAP}),
    "a_late_hook_that_only_logs": Case(
        {"loop": STEP + "net.last.register_forward_hook(lambda *_: print('called'))"}
    ),
    "all_ranks_skip_a_batch": Case({"loop": SUMS + SKIPS.format("True")}),
    "initialised_after_to_empty": Case(
        {"wrap": ON_META + "net.first.reset_parameters()\nnet.last.reset_parameters()" + WRAP}
    ),
    "a_large_vocabulary_outside_the_blocks": Case(VOCABULARY),
    "most_of_the_model_is_compiled": Case(
        {"wrap": "net.first = fast(net.first)\nmodel = DDP(net)"}
    ),
    "a_scaler_that_skips_steps": Case(
        {
            "optimizer": "optimizer = torch.optim.AdamW(model.parameters())\n"
            "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**22)",
            "loop": "with torch.autocast('cpu', torch.float16):\n    loss = loss_of(model)\n"
            "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()\nnet.zero_grad()",
        }
    ),
    "each_rank_slices_one_batch": Case({"wrap": SAME_DATA + WRAP, "data": "x = x[rank::2]"}),
    "the_model_slices_one_batch": Case(
        {
            "wrap": SAME_DATA + WRAP,
            "forward": "x = self.drop(x[rank::2]).repeat(2, 1)",
            "layers": "self.drop = nn.Dropout()",
        }
    ),
    "the_loss_is_averaged_over_ranks": Case(
        {
            "loop": "loss = loss_of(model)\ndist.all_reduce(loss.data)\nloss.backward()\n"
            "optimizer.step()\nnet.zero_grad()"
        }
    ),
    "a_frozen_layer": Case(
        {
            "wrap": "net.last.requires_grad_(False)" + WRAP,
            "optimizer": "optimizer = torch.optim.AdamW(net.first.parameters())",
        }
    ),
    "a_layer_that_is_updated_by_hand": Case(
        {
            "optimizer": "optimizer = torch.optim.AdamW(net.first.parameters())",
            "loop": STEP.replace(
                "net.zero", "for p in net.last.parameters():\n    p.data -= 0.1 * p.grad\nnet.zero"
            ),
        }
    ),
    "a_baseline_and_then_reshard": Case(
        {"wrap": FSDP2 + "torch.no_grad()(loss_of)(model)\nmodel.reshard()"}
    ),
    "a_teacher_that_never_moves": Case(
        {
            "wrap": "import copy\nteacher = copy.deepcopy(net)" + WRAP,
            "optimizer": "optimizer = torch.optim.AdamW(p for _, p in model.named_parameters())",
            "loop": "torch.no_grad()(loss_of)(teacher)\n" + STEP,
        }
    ),
    "shadow_weights_of_the_plain_model": Case(
        {"wrap": SHADOW, "loop": STEP + FOLLOW.format("net")}
    ),
    "a_load_of_all_but_the_head": Case(
        {
            "wrap": OF_DDP
            + "body = {k[7:]: v for k, v in saved.items() if k[:11] != 'module.last'}\n"
            "net.load_state_dict(body, strict=False)" + WRAP
        }
    ),
    "a_load_that_is_tried_twice": Case(
        {
            "wrap": OF_DDP + "if net.load_state_dict(saved, strict=False).missing_keys:\n"
            "    net.load_state_dict({k.removeprefix('module.'): v for k, v in saved.items()})"
            + WRAP
        }
    ),
}
