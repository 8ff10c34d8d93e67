"""`check --device cpu`, on scripts that were written for CUDA."""

import pytest

from user_scripts import check, write

pytestmark = pytest.mark.slow

START = """
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    local = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    assert torch.cuda.current_device() == local
"""
ON_THE_GPU = {"start": START, "data": "x = x.pin_memory().to(device, non_blocking=True)"}
STEP = "loss_of(model).backward()\noptimizer.step()\noptimizer.zero_grad()\n"
MOVED = (
    "model = DDP(fast(net.to(local), fullgraph=True), device_ids=[local], output_device=local)\n"
)

SCRIPTS = {
    "devices_in_every_form": {
        "layers": "self.register_buffer('scale', torch.ones(32, device='cuda:0'))",
        "forward": """
            x = x * self.scale.cuda() + torch.zeros(32, device="cuda").to(local)
            with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.device(x.device):
                assert torch.is_autocast_enabled()
                torch.cuda.Stream().wait_event(torch.cuda.Event())
                x = self.last(x).float().repeat(1, 8) if torch.cuda.is_available() else None
        """,
        "wrap": MOVED
        + """
with torch.device("cuda"), torch.cuda.device(local):
    noise = torch.rand(2, generator=torch.Generator(device="cuda"))
dist.all_reduce(noise, op=dist.ReduceOp.AVG, group=dist.new_group(backend="nccl"))
dist.barrier(device_ids=[local])
torch.save(noise, f"noise{rank}.pt"), torch.load(f"noise{rank}.pt", map_location=device)
list(torch.utils.data.DataLoader(range(2), pin_memory=True))
""",
    },
    "scaler_fused_events_and_memory": {
        "wrap": MOVED,
        "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), fused=True)\n"
        "scaler = torch.cuda.amp.GradScaler(init_scale=1024)\nassert scaler.is_enabled()",
        "loop": """
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            with torch.cuda.amp.autocast(), torch.cuda.stream(torch.cuda.Stream()):
                loss = loss_of(model)
            scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
            optimizer.zero_grad(), end.record(), torch.cuda.synchronize(), torch.cuda.empty_cache()
            print(1 / start.elapsed_time(end), torch.cuda.max_memory_allocated(device))
            print(torch.cuda.memory_stats()["active_bytes.all.peak"], torch.cuda.get_device_name())
        """,
    },
    "a_device_mesh_and_checkpointing": {
        "forward": "x = torch.utils.checkpoint.checkpoint(lambda x: x.cuda().sin(), x, "
        "use_reentrant=False)",
        "wrap": """
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard
            with torch.device("meta"):
                net = Net()
            model = fully_shard(fast(net), mesh=init_device_mesh("cuda", (2,)))
            model.to_empty(device="cuda")
            net.first.reset_parameters(), net.last.reset_parameters()
        """,
    },
    "fsdp1": {
        "wrap": "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
        "model = FSDP(fast(net), device_id=torch.cuda.current_device(), use_orig_params=True)"
    },
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_cuda_script_is_rehearsed_with_no_graph_break(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = check(write(tmp_path, **ON_THE_GPU | SCRIPTS[kind]), device="cpu")
    assert (result.verdict, result.warnings) == ("pass", []), repr(result)
    assert [facts.breaks for facts in result.ranks] == [[], []]
    assert "CUDA was emulated on the CPU" in repr(result)
    assert "CUDA kernels and NCCL were not tested" in repr(result)
    expected = {"devices_in_every_form": "bf16", "scaler_fused_events_and_memory": "fp16"}
    assert result.precision == expected.get(kind, "fp32")


def test_a_fault_is_found_in_a_rehearsal(tmp_path):
    forward = "x = x * (1 + torch.compiler.is_compiling())"
    result = check(
        write(tmp_path, **ON_THE_GPU, wrap=MOVED, forward=forward), device="cpu", find_cause=True
    )
    assert (result.verdict, result.cause.module) == ("mismatch", ""), repr(result)


TRITON = """
    import triton, triton.language as tl
    @triton.jit
    def double(pointer):
        tl.store(pointer, 2 * tl.load(pointer))
    double[(1,)](torch.ones(1, device="cuda"))
"""


@pytest.mark.parametrize(
    ("code", "name"),
    [
        (TRITON, "the Triton kernel double"),
        ("from flash_attn import flash_attn_func", "flash-attn"),
        ("torch.cuda.CUDAGraph().capture_begin()", "a CUDA graph"),
    ],
    ids=["triton", "flash-attn", "a CUDA graph"],
)
def test_what_needs_a_gpu_is_unsupported_by_name(code, name, tmp_path):
    result = check(write(tmp_path, **ON_THE_GPU, seed=code), device="cpu")
    assert result.verdict == "unsupported" and name in result.reason, repr(result)


def test_an_ordinary_error_in_a_rehearsal_stays_one(tmp_path):
    result = check(write(tmp_path, **ON_THE_GPU, seed="torch.ones(2).cuda().view(3)"), device="cpu")
    assert (result.verdict, result.fix) == ("error", None), repr(result)


@pytest.mark.parametrize("start", [START, "dist.init_process_group('nccl')", "1 / 0"])
def test_without_the_option_a_script_that_needs_a_gpu_is_told_of_it(start, tmp_path):
    result = check(write(tmp_path, start=start))
    assert result.verdict == "error"
    assert ("--device cpu" in (result.fix or "")) == (start != "1 / 0"), repr(result)
