"""Wrong scripts that look right, each beside a right one that looks like it."""

import pytest

from user_scripts import check, write

pytestmark = pytest.mark.slow

BARE = {"wrap": "model = fast(net)"}
BYPASSED = {"wrap": "wrapper = DDP(net)\nmodel = fast(net)"}
STEP = "loss_of(model).backward()\noptimizer.step()\nnet.zero_grad()\n"
ZERO = """
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero
    optimizer = Zero(model.parameters(), torch.optim.Adam, lr={})
"""
# Each rank updates its own slice of every weight, and sends it to the others.
SLICED = """
    class Sliced(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in net.parameters():
                gradient = p.grad.clone()
                {}
                own = (p - self.param_groups[0]['lr'] * gradient).chunk(2)[rank]
                dist.all_gather(list(p.chunk(2)), own)
    optimizer = Sliced(net.parameters(), lr={})
"""
REDUCING = """
    class Reducing(torch.optim.SGD):
        def step(self):
            for p in net.parameters():
                dist.all_reduce(p.grad)
            super().step()
    optimizer = Reducing(net.parameters(), lr=0.0)
"""
# Each rank's optimizer has every other parameter.
OWNERS = {
    "optimizer": "optimizer = torch.optim.SGD(list(net.parameters())[rank::2], lr=0.1)",
    "loop": STEP + "for i, p in enumerate(net.parameters()):\n    dist.broadcast(p.data, i % 2)",
}

NOT_REDUCED = {
    "zero_with_no_wrapper": BARE | {"optimizer": ZERO.format(1e-2)},
    "zero_at_a_learning_rate_of_0": BYPASSED | {"optimizer": ZERO.format(0.0)},
    "slices_from_their_owners": BARE | {"optimizer": SLICED.format("", 0.1)},
    "parameters_from_their_owners": BYPASSED | OWNERS,
    "no_wrapper_at_a_learning_rate_of_0": BARE
    | {"optimizer": "optimizer = torch.optim.SGD(net.parameters(), lr=0.0)"},
    "only_the_loss_is_reduced": BARE
    | {"loop": STEP + "dist.all_reduce(torch.stack([loss_of(model).detach()] * 2))"},
    "a_head_outside_the_wrapper": {"wrap": "net.first = DDP(net.first)\nmodel = fast(net)"},
    "a_head_on_the_wrapper": {
        "wrap": "wrapper = DDP(fast(net))\nwrapper.head = nn.Linear(4, 4)\n"
        "model = lambda x: wrapper.head(wrapper(x))",
        "optimizer": "optimizer = torch.optim.SGD(wrapper.parameters(), lr=0.1)",
    },
    "a_head_that_the_last_rank_owns": {
        "wrap": "net.first = DDP(net.first)\nmodel = fast(net)",
        "optimizer": ZERO.format(1e-2),
    },
    "only_a_confusion_matrix_is_reduced": BARE
    | {"loop": STEP + "dist.all_reduce(torch.ones(4, 4))"},
}
REDUCED = {
    "to_their_owners": BARE
    | OWNERS
    | {
        "loop": OWNERS["loop"].replace(
            "optimizer.step()",
            "for i, p in enumerate(net.parameters()):\n    dist.reduce(p.grad, i % 2)\n"
            "optimizer.step()",
        )
    },
    "into_a_buffer_before_the_step": BARE
    | {
        "optimizer": SLICED.format("gradient = p.main_grad", 0.1),
        "loop": """
            loss_of(model).backward()
            for p in net.parameters():
                p.main_grad = p.grad / 2
                dist.all_reduce(p.main_grad)
            optimizer.step()
            net.zero_grad()
        """,
    },
    "under_ddp_with_an_ema_on_rank_0": {
        "wrap": "model = DDP(fast(net))\nema = nn.ModuleList([net, Net()]) if rank == 0 else None"
    },
    "zero_under_ddp": {"optimizer": ZERO.format(0.0)},
    "in_the_optimizer_at_a_learning_rate_of_0": BARE | {"optimizer": REDUCING},
    "into_a_copy": BARE | {"optimizer": SLICED.format("dist.all_reduce(gradient)", 0.1)},
    "into_a_copy_during_warm_up": BARE
    | {"optimizer": SLICED.format("dist.all_reduce(gradient)", 0.0)},
    "parameters_from_their_owners": OWNERS,
}


@pytest.mark.parametrize("kind", NOT_REDUCED)
def test_equal_weights_do_not_excuse_unreduced_gradients(kind, tmp_path):
    result = check(write(tmp_path, **NOT_REDUCED[kind]))
    assert (result.verdict, result.without_compile_too) == ("mismatch", True), repr(result)
    assert result.culprit.kind == "replica" and "wrapper" in result.fix


@pytest.mark.parametrize("kind", REDUCED)
def test_gradients_may_be_reduced_anywhere(kind, tmp_path):
    result = check(write(tmp_path, **REDUCED[kind]))
    assert result.verdict == "pass", repr(result)


NOT_SHOWN_TO_BE_REDUCED = {
    "a_temperature_outside_the_wrapper": {
        "wrap": "wrapper, scale = DDP(fast(net)), nn.Parameter(torch.ones(()))\n"
        "model = lambda x: scale * wrapper(x)",
        "optimizer": ZERO.format(1e-2).replace("model.parameters()", "[scale, *net.parameters()]"),
    },
    "gradients_that_only_their_owners_have": BARE
    | OWNERS
    | {
        "loop": OWNERS["loop"].replace(
            "backward()", "backward(inputs=optimizer.param_groups[0]['params'])"
        )
    },
}


@pytest.mark.parametrize("kind", NOT_SHOWN_TO_BE_REDUCED)
def test_a_reduction_that_nothing_shows_is_no_pass(kind, tmp_path):
    result = check(write(tmp_path, **NOT_SHOWN_TO_BE_REDUCED[kind]))
    assert result.verdict == "inconclusive" and "averaged" in result.reason, repr(result)


EAGER = "model = DDP(net)\n"
FROZEN = "net.first.requires_grad_(False)\n"
NOT_TRAINING = {
    "a_detached_metric": {
        "wrap": EAGER + "metric = fast(lambda x: net(x).detach().softmax(1))",
        "loop": "metric(torch.ones(2, 16))\n" + STEP,
    },
    "a_metric_of_frozen_layers": {
        "wrap": FROZEN + EAGER + "metric = fast(lambda x: net.first(x).mean())",
        "loop": "metric(torch.ones(2, 16))\n" + STEP,
    },
    "a_metric_beside_a_compiled_loss": {
        "wrap": EAGER + "both = fast(lambda out, x: (out.square().mean(), net(x).softmax(1)))",
        "loop": "x = torch.randn(8, 16, generator=data)\nboth(model(x), x)[0].backward()\n"
        "optimizer.step()",
    },
    "a_weight_penalty": {
        "wrap": EAGER + "penalized = fast(lambda x: x + sum(p.norm() for p in net.parameters()))",
        "loop": "penalized(loss_of(model)).backward()\noptimizer.step()\nnet.zero_grad()",
    },
    "a_penalty_on_the_distance_moved": {
        "wrap": EAGER + "pairs = [(p, p.detach() + 1) for p in net.parameters()]\n"
        "penalty = fast(lambda: sum((p - start).square().sum() for p, start in pairs))",
        "loop": "(loss_of(model) + penalty()).backward()\noptimizer.step()\nnet.zero_grad()",
    },
    "a_saliency_map": {
        "wrap": EAGER + "saliency = fast(torch.func.grad(lambda x: net(x).sum()))",
        "loop": "saliency(torch.ones(2, 16))\n" + STEP,
    },
    "a_frozen_probe_inside_forward": {
        "layers": "self.probe = nn.Linear(32, 1).requires_grad_(False)",
        "forward": "self.logged = metric(x.detach())",
        "wrap": EAGER + "metric = fast(lambda hidden: net.probe(hidden).mean())",
    },
    "validation_with_compiled_autograd_on": {
        "wrap": EAGER + "torch._dynamo.config.compiled_autograd = True\njudge = fast(net)",
        "loop": "loss_of(judge)\n" + STEP,
    },
}
TRAINING = {
    "frozen_layers": (
        {"wrap": FROZEN + "net.first.forward = fast(net.first.forward)\n" + EAGER},
        544 / 676,
    ),
    "with_a_metric": ({"loop": "fast(lambda x: net(x).argmax(1))(torch.ones(2, 16))\n" + STEP}, 1),
    "with_no_batch": (
        {
            "layers": "self.z = nn.Parameter(torch.randn(8, 16))",
            "wrap": "inner = net.forward\nnet.forward = lambda x: inner(net.z)\n"
            "model = DDP(fast(net))",
        },
        1,
    ),
    "fsdp2_left_unsharded": (
        {
            "wrap": "from torch.distributed.fsdp import fully_shard\n"
            "model = fully_shard(fast(net))",
            "loop": "loss_of(model).backward()\nif step:\n    torch.no_grad()(loss_of)(model)\n"
            "optimizer.step()\noptimizer.zero_grad()\nmodel.reshard()",
        },
        1,
    ),
    "written_in_place": ({"forward": "x[:, :4] += self.last(x.clone())"}, 1),
}


@pytest.mark.parametrize("kind", NOT_TRAINING)
def test_a_graph_that_is_not_the_forward_pass_does_not_count(kind, tmp_path):
    result = check(write(tmp_path, **NOT_TRAINING[kind]))
    assert result.verdict == "not_compiled", repr(result)


@pytest.mark.parametrize("kind", TRAINING)
def test_a_graph_in_the_forward_pass_counts(kind, tmp_path):
    parts, share = TRAINING[kind]
    result = check(write(tmp_path, **parts))
    assert result.verdict == "pass", repr(result)
    assert result.ranks[0].compiled_share == pytest.approx(share)


SKEWED = "if torch.compiler.is_compiling():\n    x = x * 1.004 - (x * 0.004).detach()\n"
UNRELATED_BF16 = {
    "a_metric": {"loop": "fast(lambda x: x.bfloat16().sum())(torch.ones(4))\n" + STEP},
    "a_statistic_in_the_same_graph": {"forward": SKEWED + "self.seen = x.bfloat16().mean()"},
    "a_second_model": {
        "wrap": "model, other = DDP(fast(net)), DDP(fast(nn.Linear(16, 4)))",
        "optimizer": "optimizer = torch.optim.SGD([*net.parameters(), *other.parameters()], 0.1)",
        "loop": "with torch.autocast('cpu'):\n    loss_of(other).backward()\n" + STEP,
    },
}


@pytest.mark.parametrize("kind", UNRELATED_BF16)
def test_bf16_elsewhere_does_not_loosen_a_float32_gradient(kind, tmp_path):
    result = check(write(tmp_path, **{"forward": SKEWED} | UNRELATED_BF16[kind]))
    assert result.verdict == "mismatch", repr(result)
    assert (result.culprit.name, result.culprit.allowance) == ("first.weight", 5e-5)


def test_float32_weights_on_either_side_of_bf16_get_its_allowance(tmp_path):
    """Compiled code keeps float32 where eager rounds to bf16, as Inductor's fused kernels do."""
    rounding = (
        "low = x.bfloat16()\nx = x + 0 * low if torch.compiler.is_compiling() else low.float()"
    )
    result = check(write(tmp_path, forward=rounding))
    assert result.verdict == "pass", repr(result)
    assert max(row.error for row in result.worst if row.kind == "gradient") > 5e-4


def test_a_buffer_that_the_compiled_run_lacks(tmp_path):
    forward = "if not torch.compiler.is_compiling():\n    self.scale = x.detach().std()"
    result = check(
        write(tmp_path, layers="self.register_buffer('scale', None)", forward=forward, **BARE),
        world_size=1,
    )
    assert result.verdict == "mismatch", repr(result)
    assert (result.culprit.kind, result.culprit.name) == ("buffer", "scale")


# Column-parallel, then row-parallel. With one seed, every shard starts equal.
HAND_CUT = {
    "wrap": """
        import torch.distributed.nn.functional as collectives
        data.manual_seed(0)
        nn.init.zeros_(net.first.bias)
        {}
        inner = fast(net)
        model = lambda x: torch.cat(collectives.all_gather(inner(x)), 1)
    """,
    "optimizer": "optimizer = torch.optim.AdamW(net.parameters())",
    "loop": STEP,
}
HAND_PIPELINE = {
    "wrap": "net = nn.ModuleDict({{{0}: nn.Linear(16, 16)}})\n"
    "model = fast(lambda x: net[{0}](x).tanh())",
    "optimizer": "optimizer = torch.optim.AdamW(net.parameters())",
    "loop": """
        x, back = torch.randn(8, 16, generator=data), torch.empty(8, 16)
        if rank == 0:
            dist.send((out := model(x)).detach(), 1)
            dist.recv(back, 1)
            out.backward(back)
        else:
            dist.recv(x, 0)
            model(x.requires_grad_()).square().mean().backward()
            dist.send(x.grad, 0)
        optimizer.step()
        optimizer.zero_grad()
    """,
}


def filled(parts, text):
    return parts | {"wrap": parts["wrap"].format(text)}


UNDESCRIBED = {
    "shards_with_a_zero_bias": filled(
        HAND_CUT, "for p in (net.first.weight, *net.last.parameters()): p.data += 0.1 * rank"
    ),
    "shards_that_all_start_equal": filled(HAND_CUT, ""),
    "stages_with_the_same_names": filled(HAND_PIPELINE, "'layer'"),
}


@pytest.mark.parametrize("kind", UNDESCRIBED)
def test_what_is_cut_by_hand_is_not_taken_for_replicas(kind, tmp_path):
    result = check(write(tmp_path, **UNDESCRIBED[kind]))
    assert result.verdict == "pass" and "replicas agree" not in result.reason, repr(result)
    assert "replicas were not checked" in repr(result)


def test_a_fault_in_what_is_cut_by_hand_is_still_found(tmp_path):
    parts = UNDESCRIBED["shards_with_a_zero_bias"]
    result = check(write(tmp_path, **parts, forward=SKEWED))
    assert (result.verdict, result.culprit.name) == ("mismatch", "first.weight"), repr(result)


@pytest.mark.parametrize(
    "parts",
    [
        filled(HAND_CUT, "net.first.weight.data += 0.1 * rank"),
        filled(HAND_CUT, "data.manual_seed(rank)"),
        filled(
            HAND_CUT,
            "data.manual_seed(rank); net.last.weight.data += rank; net.first = DDP(net.first)",
        ),
        BARE | {"loop": STEP + "(dist.send if rank else dist.recv)(torch.ones(2, 2), 1 - rank)"},
    ],
    ids=[
        "a layer that starts equal beside a shard",
        "gathered features",
        "with a head outside DDP",
        "a metric sent to rank 0",
    ],
)
def test_replicas_that_exchange_something_are_not_taken_for_shards(parts, tmp_path):
    result = check(write(tmp_path, **parts))
    assert result.verdict == "inconclusive" and "cuts itself" in result.reason, repr(result)


def test_stages_with_names_of_their_own_have_no_replicas(tmp_path):
    result = check(write(tmp_path, **filled(HAND_PIPELINE, "str(rank)")))
    assert result.verdict == "pass" and "replicas" not in result.reason, repr(result)


def test_a_name_that_the_other_rank_lacks_is_not_equal(tmp_path):
    extra = "if rank == 0:\n    net.last = nn.Sequential(net.last, nn.Linear(4, 4))\n"
    loop = "loss_of(model).backward()\ndist.all_reduce(net.first.weight.grad)\n"
    loop += "dist.all_reduce(net.first.bias.grad)\noptimizer.step()\nnet.zero_grad()"
    loop += "\ndist.all_reduce(torch.ones(4, 4))  # A confusion matrix is no activation."
    result = check(write(tmp_path, wrap=extra + "model = fast(net)", loop=loop))
    assert result.verdict == "inconclusive" and "Only some ranks" in result.reason, repr(result)


def test_a_parameter_that_one_ranks_optimizer_lacks(tmp_path):
    optimizer = "optimizer = torch.optim.SGD(list(net.parameters())[: 4 - rank], lr=0.1)"
    result = check(write(tmp_path, optimizer=optimizer, loop=STEP))
    assert result.verdict == "mismatch", repr(result)
    assert (result.culprit.kind, result.culprit.name) == ("replica", "last.bias")


@pytest.mark.parametrize(
    ("forward", "verdict"),
    [
        ("x = F.dropout(x, training=torch.compiler.is_compiling())", "mismatch"),
        ("x = x * torch.from_numpy(np.random.rand(32)).float()", "inconclusive"),
    ],
    ids=["dropout only under compile", "numpy"],
)
def test_only_numpy_excuses_other_random_numbers_without_inductor(forward, verdict, tmp_path):
    assert check(write(tmp_path, forward=forward)).verdict == verdict


def test_a_loss_that_cancels_to_zero_is_no_mismatch(tmp_path):
    """A policy loss with normalised advantages. Compiled, the sum is taken in another order."""
    wrap = """
        model = DDP(net)
        @fast
        def policy_loss(x):
            chosen, advantage = model(x).log_softmax(1)[:, 0], x[:, 0] - x[:, 0].mean()
            terms = (chosen - chosen.detach()).exp() * advantage
            return terms.cumsum(0)[-1] if torch.compiler.is_compiling() else terms.flip(0).sum()
    """
    loop = "policy_loss(torch.randn(8, 16, generator=data)).backward()\noptimizer.step()"
    result = check(write(tmp_path, wrap=wrap, loop=loop))
    assert result.verdict == "pass", repr(result)
    assert max(map(abs, result.ranks[0].losses)) < 1e-5
