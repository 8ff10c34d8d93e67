"""diffusers' DiT with compiled blocks, an EMA, and noise that differs between ranks.

    pip install diffusers
    torchrun --standalone --nproc-per-node=2 train_diffusion.py

It takes a GPU for each rank if there are enough, and otherwise runs on CPUs.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel
from diffusers.training_utils import EMAModel
from torch.nn.parallel import DistributedDataParallel as DDP


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 4}
    denoiser = DiTTransformer2DModel(sample_size=8, num_embeds_ada_norm=10, **sizes).to(device)

    # begin recipe
    # Needs: `denoiser`, a transformer from diffusers on this rank's device, and an
    # initialised process group.

    for block in denoiser.transformer_blocks:
        block.compile(fullgraph=True)
    model = DDP(denoiser)
    # After each update, call average.step(denoiser.parameters()).
    average = EMAModel(denoiser.parameters())
    torch.manual_seed(1 + dist.get_rank())  # Each rank now draws its own noise.
    # end recipe

    optimizer, scheduler = torch.optim.AdamW(model.parameters()), DDPMScheduler()
    for step in range(10):
        labels = torch.randint(10, (8,), device=device)
        latents = (labels / 10).view(8, 1, 1, 1).expand(8, 4, 8, 8)
        noise, times = torch.randn_like(latents), torch.randint(1000, (8,), device=device)
        predicted = model(scheduler.add_noise(latents, noise, times), times, labels).sample
        loss = F.mse_loss(predicted, noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(denoiser.parameters())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    average.copy_to(denoiser.parameters())
    if dist.get_rank() == 0:
        denoiser.save_pretrained("denoiser")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
